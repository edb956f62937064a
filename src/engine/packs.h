#pragma once

#include <span>
#include <vector>

#include "engine/scoring.h"

namespace nybble {

/// Examples that share a pass. It points into their tokens.
struct Pack {
  std::vector<size_t> members;
  std::vector<Segment> segments;
  std::vector<int32_t> outputs;  ///< the rows that predict the targets
  std::vector<Token> targets;
  int32_t rows = 0;

  /// The last target and what follows it predict nothing, and are left out.
  void add(const Example& example, size_t index);
};

/// Fails unless the model can take each example, and its targets are in order.
void check_examples(const Model& model, std::span<const Example> examples);

/// Adds the example to the last pack if it fits, and otherwise to a new one; or, if it has no
/// target, to none.
void add_to_packs(std::vector<Pack>& packs, const Example& example, size_t index,
                  int64_t batch_tokens);

/// Keeps their order, and leaves out those with no target. One that is longer than `batch_tokens`
/// has a pack to itself.
std::vector<Pack> pack_examples(std::span<const Example> examples, int64_t batch_tokens);

}  // namespace nybble
