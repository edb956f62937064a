#pragma once

#include <cstdint>
#include <memory>
#include <optional>

namespace nybble {

class Drafter;

/// None of these changes a completion, except that `context_length` may cut it short and
/// `fp8_cache` rounds the keys.
struct EngineOptions {
  static constexpr int64_t kMostDraftSteps = 8;

  int64_t batch_tokens = 2048;  ///< in one step, not counting drafts
  int64_t max_running = 256;
  /// The KV cache has the smaller of these two sizes, of those that are not zero. With neither, it
  /// has what can be of use, up to half of the free memory.
  int64_t cache_tokens = 0;
  double memory_fraction = 0;  ///< of the device's memory, for the weights and the cache together
  int64_t context_length = 0;  ///< zero: the model's
  bool fp8_cache = false;
  bool prefix_cache = true;
  bool longest_prefix_first = false;  ///< in place of first come, first served

  int64_t draft_steps = 0;  ///< tokens that the multi-token prediction layer proposes at a time
  std::shared_ptr<const Drafter> drafter;  ///< null: the checkpoint's

  // Unless given, these two are on for a GPU and off for the CPU.

  std::optional<bool> overlap;  ///< queue a step before reading the last one's tokens
  std::optional<bool> padding;  ///< round decoding batches up, so that their shapes repeat

  /// Fails, naming the option, if one is out of range for a model of that context.
  void check(int64_t max_positions) const;
};

}  // namespace nybble
