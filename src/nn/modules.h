#pragma once

#include <memory>
#include <string>

#include "nn/adapter.h"
#include "nn/weights.h"

namespace nybble {

/// One block's weights with an adapter's factors laid over them, by their names in the table.
class Modules {
 public:
  Modules(const WeightStore& weights, const Adapter* adapter, size_t block)
      : block_(weights.block(block)),
        loras_(adapter != nullptr ? &adapter->block(block) : nullptr) {}

  const Matrix& matrix(const std::string& name) const { return block_->matrices.at(name); }
  const Tensor& vector(const std::string& name) const { return block_->vectors.at(name); }
  Tensor optional_vector(const std::string& name) const;

  Linear linear(const std::string& name) const { return linear(name, matrix(name)); }
  /// A layer whose weight is tied to another's.
  Linear linear(const std::string& name, const Matrix& tied) const;

 private:
  std::shared_ptr<const Block> block_;
  const Adapter::BlockLoras* loras_;
};

}  // namespace nybble
