#pragma once

#include <vector>

#include "comm/layout.h"
#include "models/config.h"
#include "nn/tensor_table.h"

namespace nybble {

/// Each stage's layers: as even as they can be, given that a layer that takes its keys from an
/// earlier layer's indexer stays with that layer.
std::vector<Interval> cut_into_stages(const ModelConfig& config, int stages);

/// Divides a model's layers among equal runs of ranks, for inference. Every stage has the embedding
/// and the head, and gets the final states. So all ranks draw the same tokens.
class Pipeline {
 public:
  Pipeline(const ModelConfig& config, const Communicator& ranks, int stages);

  int stages() const { return across_.size(); }
  bool first() const { return across_.rank() == 0; }
  /// This stage's.
  Interval layers() const { return layers_; }

  const Communicator& everyone() const { return everyone_; }
  const Communicator& stage() const { return stage_; }

  /// The table with nothing in the other stages' layers.
  TensorTable held(TensorTable table) const;

  /// This rank's rows from the stage before.
  Tensor receive(DType dtype, Shape shape) const;
  /// Passes on this stage's result, and gives the last stage's, which has the shape `last`.
  Tensor finish(const Tensor& result, Shape last) const;

 private:
  Communicator everyone_;
  Communicator stage_;
  Communicator across_;  ///< those with this rank's place in their stages
  Interval layers_;
};

}  // namespace nybble
