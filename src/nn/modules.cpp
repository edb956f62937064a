#include "nn/modules.h"

namespace nybble {

Tensor Modules::optional_vector(const std::string& name) const {
  const auto found = block_->vectors.find(name);
  return found != block_->vectors.end() ? found->second : Tensor();
}

Linear Modules::linear(const std::string& name, const Matrix& tied) const {
  Linear layer{.matrix = tied, .bias = optional_vector(name + ".bias")};
  if (loras_ != nullptr) {
    if (const auto found = loras_->find(name); found != loras_->end()) {
      layer.lora = &found->second;
    }
  }
  return layer;
}

}  // namespace nybble
