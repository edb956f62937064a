#include "nn/adapter_windows.h"

namespace nybble {

Tensor AdapterWindows::add(size_t block, const std::string& name, const Tensor& value) {
  Window& window = windows_[{block % 2, name, value.rows(), value.cols()}];
  if (!window.memory) {
    window.memory = backend_->arena().persistent(value.dtype(), value.shape());
  }
  factors_[block].push_back({value, &window});
  return window.memory;
}

void AdapterWindows::prefetch(size_t block, const Parameters::Revision& revision) {
  std::vector<Link::Copy> copies;
  for (const auto& [value, window] : factors_[block]) {
    if (window->block != block || window->revision != revision) {
      copies.push_back({value, window->memory});
      window->block = block;
      window->revision = revision;
    }
  }
  if (!copies.empty()) {
    arriving_.wait();
    arriving_ = backend_->link().fetch(std::move(copies));
    arriving_block_ = block;
  }
}

void AdapterWindows::fetch(size_t block, const Parameters::Revision& revision) {
  prefetch(block, revision);
  if (arriving_block_ == block) {
    arriving_.wait();
  }
}

}  // namespace nybble
