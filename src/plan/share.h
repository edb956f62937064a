#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "nn/weight_layout.h"
#include "plan/job.h"
#include "plan/outline.h"

namespace nybble::plan {

/// One rank's piece of a linear layer, or of a layer's experts.
struct HeldMatrix {
  std::string name;
  Role role = Role::attention;
  Shape shape;
  int64_t count = 1;
  int64_t bytes = 0;
  bool nvfp4 = false;
  int64_t rank = 0;  ///< of its adapter; zero if it has none
  int64_t adapter_values = 0;

  /// One of its adapter's two.
  struct Factor {
    int64_t values = 0;
    int64_t pieces = 1;  ///< that ranks divide it into
  };
  std::vector<Factor> factors;

  bool adapted() const { return rank > 0; }
};

struct HeldBlock {
  std::vector<HeldMatrix> matrices;
  int64_t adapter_values = 0;

  /// The one of that role whose name ends so. An absent one is empty.
  const HeldMatrix& matrix(Role role, std::string_view ending) const;
};

/// What the first rank holds under a layout. No other rank holds more.
class Share {
 public:
  /// The outline must outlive it.
  Share(const Outline& outline, const AdapterForm& adapter, const Layout& layout);

  const ModelConfig& config() const { return outline_->config(); }
  const Layout& layout() const { return layout_; }
  /// The layers in order, and last the embedding and the head.
  const std::vector<HeldBlock>& blocks() const { return blocks_; }
  const HeldMatrix& head() const { return blocks_.back().matrix(Role::head, ""); }

  const WeightSizes& weights() const { return weights_; }
  int64_t adapter_values() const { return adapter_values_; }
  /// The factors that other ranks hold too, whose gradients a step must sum.
  struct Copied {
    int64_t tensors = 0;
    int64_t values = 0;
  };
  /// In a job of that many ranks.
  Copied copied(int ranks) const;
  /// The first block that has an adapter, or the count of blocks.
  size_t lowest_adapted() const;

  int64_t cache_bytes_per_token(bool fp8) const;

 private:
  void add_block(const BlockSpec& spec, const AdapterForm& adapter);

  const Outline* outline_;
  Layout layout_;
  std::vector<HeldBlock> blocks_;
  WeightSizes weights_;
  int64_t adapter_values_ = 0;
};

}  // namespace nybble::plan
