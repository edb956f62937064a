#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "nn/weights.h"

namespace nybble {

/// Blocks that stay on the device, numbered as they are added.
class ResidentWeights final : public WeightStore {
 public:
  /// `borrowed_bytes` of it belong to another store, which counts them.
  void add(Block block, int64_t borrowed_bytes = 0) {
    bytes_ += block.bytes() - borrowed_bytes;
    blocks_.push_back(std::make_shared<Block>(std::move(block)));
  }

  std::shared_ptr<const Block> block(size_t index) const override { return blocks_.at(index); }
  int64_t bytes() const override { return bytes_; }

 private:
  std::vector<std::shared_ptr<const Block>> blocks_;
  int64_t bytes_ = 0;
};

}  // namespace nybble
