#include "nn/adapters.h"

#include <utility>

namespace nybble {

Adapters::Adapters(const Adapter* adapter) {
  if (adapter != nullptr) {
    adapters_.push_back(adapter);
  }
}

Adapters::Adapters(std::vector<const Adapter*> adapters, Tensor owners)
    : adapters_(std::move(adapters)), owners_(adapters_.empty() ? Tensor() : std::move(owners)) {
  require(adapters_.size() <= kMost, "a batch can hold ", kMost, " adapters, not ",
          adapters_.size());
  require(adapters_.empty() || owners_, "a batch of several adapters must say which row has which");
}

Adapters Adapters::of_rows(Backend& backend, const Tensor& rows) const {
  if (!owners_ || !rows) {
    return *this;
  }
  const Tensor owners = backend.empty(DType::i32, {rows.size(), 1});
  backend.gather_rows(owners_.with_cols(1), rows, owners);
  return {adapters_, owners};
}

}  // namespace nybble
