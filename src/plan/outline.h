#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "models/config.h"
#include "nn/tensor_table.h"

namespace nybble::plan {

/// What is known of a checkpoint without reading a weight: its tensors, and how each is stored.
class Outline {
 public:
  /// The config files are enough. If the weight files are there too, their headers have the say.
  explicit Outline(const std::filesystem::path& folder);

  const ModelConfig& config() const { return config_; }
  const TensorTable& table() const { return table_; }
  /// No blocks if the model has no prediction layer.
  const TensorTable& prediction() const { return prediction_; }

  /// Of all tensors, as a shard index's total_size counts them.
  int64_t checkpoint_bytes() const { return checkpoint_bytes_; }
  int64_t checkpoint_tensors() const { return checkpoint_tensors_; }
  /// Whether the weight files are in the folder already.
  bool has_files() const { return has_files_; }

  Packing packing(const BlockSpec& block, const TensorSpec& tensor) const;
  bool is_nvfp4(const BlockSpec& block, const TensorSpec& tensor) const;

  /// On a GPU, of a `tensor` that may be a cut of one of the block's. NVFP4 stays packed, other
  /// matrices become bf16, and vectors f32.
  int64_t loaded_bytes(const BlockSpec& block, const TensorSpec& tensor) const;

 private:
  void read_config(const std::filesystem::path& folder);
  void read_files(const std::filesystem::path& folder);

  ModelConfig config_;
  TensorTable table_;
  TensorTable prediction_;
  std::map<std::string, Packing> packings_;  ///< by module; a layer's first expert stands for all
  int64_t checkpoint_bytes_ = 0;
  int64_t checkpoint_tensors_ = 0;
  bool has_files_ = false;
};

}  // namespace nybble::plan
