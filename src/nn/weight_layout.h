#pragma once

// How a bound on the weights' memory is spent. It needs only sizes.

#include <cstdint>
#include <optional>
#include <vector>

namespace nybble {

/// Bounds in bytes. One that is absent is chosen from the memory that is free.
struct WeightLimits {
  std::optional<int64_t> device;
  std::optional<int64_t> host;  ///< pinned; what lies beyond both is read from the files
  /// If present, this many threads of the CPU, or with zero all that can be spared, compute some of
  /// the experts that the device lacks. That alone changes results, in their last bits.
  std::optional<int> cpu_threads;
  int neighbours = 1;  ///< processes that share the host's memory, this one among them
};

struct WeightSizes {
  struct Block {
    int64_t dense = 0;    ///< the bytes of its matrices, but for the experts below
    int64_t experts = 0;  ///< how many routed experts of the usual size it has
  };

  std::vector<Block> blocks;  ///< as in a TensorTable, so the embedding and the head come last
  int64_t expert_bytes = 0;   ///< of one expert's matrices
  int64_t fixed = 0;          ///< what never leaves the device, such as the norms

  int64_t total() const;
  /// The smallest bound that works: room for the largest block.
  int64_t least() const;
};

struct WeightLayout {
  std::vector<bool> resident;  ///< by block: whether its dense matrices stay
  int64_t buffers = 0;         ///< that the others take turns in; a second lets them arrive early
  int64_t buffer_bytes = 0;
  int64_t cached_experts = 0;  ///< zero: the experts travel with their blocks
  int64_t bytes = 0;           ///< in all
};

/// All of the weights if they leave a tenth of `free`, and else a part that leaves room for work.
int64_t default_weight_memory(const WeightSizes& sizes, int64_t free);

/// Fails, naming the least that would do, if `limit` is too small.
void check_weight_memory(int64_t limit, int64_t least);

/// Spends `limit` on: the embedding and the head; two layers in flight; dense matrices, which every
/// token needs; and last on more experts. If even the first with one layer is too much, whole
/// blocks take turns.
WeightLayout plan_weights(const WeightSizes& sizes, int64_t limit);

}  // namespace nybble
