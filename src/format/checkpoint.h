#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "format/matrix.h"
#include "format/safetensors.h"

namespace nybble {

struct ShardList;

/// Whose names a linear layer's tensors follow.
enum class Packing : uint8_t { plain, modelopt, compressed_tensors };

/// The tensors that hold one linear layer's weight. They belong to their checkpoint.
struct StoredMatrix {
  Packing packing = Packing::plain;
  Encoding encoding = Encoding::f32;
  const StoredTensor* weight = nullptr;
  const StoredTensor* block_scales = nullptr;  ///< NVFP4 only
  const StoredTensor* global_scale = nullptr;  ///< NVFP4 only

  std::vector<const StoredTensor*> tensors() const;
};

/// The tensors of a Hugging Face model folder, memory-mapped.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);
  /// Only these of the folder's files.
  Checkpoint(const std::filesystem::path& folder, const ShardList& shards);

  const std::filesystem::path& folder() const;

  /// The weight files, relative to the folder.
  const std::vector<std::string>& files() const { return files_; }

  /// Experts that a file stacks in one tensor appear here one by one, under their usual names.
  const TensorMap& tensors() const { return tensors_; }

  /// Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;

  /// The weight of the layer `module` ("model.layers.0.mlp.up_proj"), in whichever encoding its
  /// tensors' types show. Copies nothing. Errors name the tensor that is missing or misshapen.
  /// NVFP4 scales are read once, to refuse any that are not valid.
  HostMatrix matrix(const std::string& module, Shape expected) const;

  /// A one-dimensional float tensor, widened.
  std::vector<float> vector(const std::string& name, int64_t expected_size) const;

  /// The checks of `matrix` and `vector` that read no matrix and no scale.
  StoredMatrix locate_matrix(const std::string& module, Shape expected) const;
  const StoredTensor& locate_vector(const std::string& name, int64_t expected_size) const;

 private:
  const StoredTensor& at(const std::string& name) const;
  void add(const StoredTensor& tensor);
  void add_experts(const StoredTensor& stack, const std::vector<std::string>& projections);

  std::filesystem::path folder_;
  std::vector<std::string> files_;
  TensorMap tensors_;
};

}  // namespace nybble
