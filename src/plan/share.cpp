#include "plan/share.h"

#include <algorithm>

#include "models/family.h"
#include "models/sharding.h"
#include "nn/kv_cache.h"

namespace nybble::plan {

const HeldMatrix& HeldBlock::matrix(Role role, std::string_view ending) const {
  static const HeldMatrix absent{.count = 0};
  const auto found = std::ranges::find_if(matrices, [&](const HeldMatrix& matrix) {
    return matrix.role == role && matrix.name.ends_with(ending);
  });
  return found == matrices.end() ? absent : *found;
}

Share::Share(const Outline& outline, const AdapterForm& adapter, const Layout& layout)
    : outline_(&outline), layout_(layout) {
  for (const BlockSpec& spec : outline.table().blocks) {
    add_block(spec, adapter);
  }
}

void Share::add_block(const BlockSpec& spec, const AdapterForm& adapter) {
  HeldBlock& block = blocks_.emplace_back();
  WeightSizes::Block& sizes = weights_.blocks.emplace_back();
  int64_t expert_bytes = 0;
  for (TensorSpec tensor : spec.tensors) {
    const Piece piece = piece_of(tensor, layout_, 0);
    const Shape whole = tensor.shape;
    tensor.shape = piece.shape();
    tensor.count = piece.matrices.count;
    const int64_t bytes = outline_->loaded_bytes(spec, tensor);
    if (tensor.is_vector()) {
      weights_.fixed += bytes;
      continue;
    }
    const bool routed = tensor.role == Role::routed_expert;
    if (routed) {
      sizes.experts = tensor.count;
      expert_bytes += bytes / tensor.count;
    } else {
      sizes.dense += bytes;
    }

    const bool nvfp4 = outline_->is_nvfp4(spec, tensor);
    if (tensor.role == Role::embedding && config().tied_head) {
      tensor.name = kHeadName;
      tensor.role = Role::head;
    }
    HeldMatrix matrix{tensor.name, tensor.role, tensor.shape, tensor.count, bytes, nvfp4};
    if (const auto found = adapter.find(spec.full_name(tensor)); found != adapter.end()) {
      const auto [rank, shared_a, shared_b] = found->second;
      const auto add = [&](int64_t side, int64_t whole_side, bool shared) {
        const int64_t values = rank * side * (shared ? 1 : tensor.count);
        const int64_t stacks = routed && !shared ? layout_.ep : 1;
        matrix.adapter_values += values;
        matrix.factors.push_back({values, stacks * ceil_div(whole_side, side)});
      };
      matrix.rank = rank;
      add(tensor.shape.cols, whole.cols, shared_a);
      add(tensor.shape.rows, whole.rows, shared_b);
    }
    block.adapter_values += matrix.adapter_values;
    block.matrices.push_back(matrix);
  }
  adapter_values_ += block.adapter_values;

  // The first mixture's experts are the usual ones. A layer in another encoding travels whole.
  if (weights_.expert_bytes == 0) {
    weights_.expert_bytes = expert_bytes;
  } else if (expert_bytes != weights_.expert_bytes) {
    sizes = {.dense = sizes.dense + sizes.experts * expert_bytes};
  }
}

Share::Copied Share::copied(int ranks) const {
  Copied copied;
  for (const HeldBlock& block : blocks_) {
    for (const HeldMatrix& matrix : block.matrices) {
      for (const auto [values, pieces] : matrix.factors) {
        if (2 * pieces <= ranks) {
          ++copied.tensors;
          copied.values += values;
        }
      }
    }
  }
  return copied;
}

size_t Share::lowest_adapted() const {
  const auto adapted = [](const HeldBlock& block) { return block.adapter_values > 0; };
  return std::ranges::find_if(blocks_, adapted) - blocks_.begin();
}

int64_t Share::cache_bytes_per_token(bool fp8) const {
  const ModelConfig own = held_config(config(), layout_);
  CacheWidths widths;
  for (int64_t layer = 0; layer < own.layers; ++layer) {
    widths.push_back(family_of(own).cache_widths(own, layer));
  }
  return KvCache::bytes_per_token(DType::bf16, widths, fp8 ? KvFormat::fp8 : KvFormat::activations);
}

}  // namespace nybble::plan
