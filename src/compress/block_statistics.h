#pragma once

#include <map>
#include <string>

#include "compress/input_statistics.h"
#include "compress/layer_pass.h"
#include "compress/recipe.h"
#include "format/json.h"
#include "nn/observer.h"

namespace nybble {

/// The name in the table of the layer whose input stands for a whole fused set's.
std::string observed_layer(const FusedSet& set);

/// Gathers the statistics of some of one block's inputs.
class BlockStatistics : public Observer {
 public:
  using Inputs = std::map<std::string, InputStatistics, std::less<>>;

  /// What to gather, as JSON so that other ranks can be told. The `rounded` sets get moments within
  /// `span`; the rest of `sets` only a range.
  static Json plan(std::span<const FusedSet> sets, std::span<const FusedSet> rounded, int64_t span);

  BlockStatistics(Backend& backend, const Json& plan);

  /// Runs the pass's next layer, or after the last the head's input, on each of `ranks`.
  void measure(LayerPass& pass, const Communicator& ranks);

  void input(const Context& ctx, size_t block, std::string_view module, const Tensor& x,
             const Grouping& grouping) override;

  /// By `observed_layer`.
  Inputs& inputs() { return inputs_; }

 private:
  Inputs inputs_;
};

}  // namespace nybble
