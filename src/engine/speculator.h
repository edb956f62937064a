#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/request.h"

namespace nybble {

class Drafter;

/// What the drafter needs to know of one of a step's segments.
struct DraftSource {
  Segment segment;                            ///< the model's
  std::vector<Token> next;                    ///< the token that follows each of its rows
  int64_t last = -1;                          ///< the row to draft from; negative for no drafts
  const SamplingOptions* sampling = nullptr;  ///< null: greedy
};

/// The drafter and its KV cache, which has the same pages as the model's.
class Speculator {
 public:
  /// One proposal's inputs on the device.
  struct Inputs {
    Batch first;
    std::vector<Batch> later;
    std::vector<Sampling> draws;
    Tensor memory;  ///< of the draws
  };

  Speculator(const Model& model, std::shared_ptr<const Drafter> drafter, int64_t steps,
             KvCache::Size size, KvFormat format);

  /// The positions after a sequence's tokens that verifying and then drafting may write to.
  static int64_t lookahead(int64_t steps) { return steps > 0 ? 2 * steps - 1 : 0; }

  /// If `inputs` was filled before, for a step of the same shape, its addresses stay.
  void pack(std::span<const DraftSource> sources, int64_t max_keys, Inputs& inputs) const;
  /// i32 [steps, the sources that draft], from the final states of all of the step's rows.
  Tensor propose(const Inputs& inputs, const Tensor& hidden) const;

 private:
  const Model* model_;
  std::shared_ptr<const Drafter> drafter_;
  int64_t steps_;
  KvCache cache_;
};

}  // namespace nybble
