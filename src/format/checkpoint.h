#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "format/matrix.h"
#include "format/safetensors.h"

namespace nybble {

class ThreadPool;

/// Whose names a linear layer's tensors follow.
enum class Packing : uint8_t { plain, modelopt, compressed_tensors, fp8 };

/// The tensors that hold one linear layer's weight. They belong to their checkpoint.
struct StoredMatrix {
  Packing packing = Packing::plain;
  Encoding encoding = Encoding::f32;  ///< of `Checkpoint::matrix`, which widens FP8
  const StoredTensor* weight = nullptr;
  const StoredTensor* block_scales = nullptr;  ///< NVFP4 and FP8
  const StoredTensor* global_scale = nullptr;  ///< NVFP4 only
  Shape fp8_block;                             ///< the weights that share a scale

  std::vector<const StoredTensor*> tensors() const;
};

/// The tensors of a Hugging Face model folder, memory-mapped.
class Checkpoint {
 public:
  /// FP8 layers are read as `fp8_as`: BF16, or F32 to be exact.
  explicit Checkpoint(const std::filesystem::path& folder, Encoding fp8_as = Encoding::bf16);

  /// Adds the tensors of one of the folder's files that the index does not list.
  void include(const std::string& file);

  const std::filesystem::path& folder() const;

  /// The weight files, relative to the folder.
  const std::vector<std::string>& files() const { return files_; }

  /// Experts that a file stacks in one tensor appear here one by one, under their usual names.
  const TensorMap& tensors() const { return tensors_; }

  /// Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;

  /// The weight of the layer `module` ("model.layers.0.mlp.up_proj"), in whichever encoding its
  /// tensors' types show. Errors name the tensor that is missing or misshapen. Scales are read
  /// once, to refuse any that are not valid. Only FP8 is copied, on `threads` if there are any.
  HostMatrix matrix(const std::string& module, Shape expected, ThreadPool* threads = nullptr) const;

  /// The layer's activation scale in either format, or null.
  const StoredTensor* input_scale_tensor(const std::string& module) const;

  /// Its value as ModelOpt means it: the largest magnitude that it covers, over 2688.
  std::optional<float> input_scale(const std::string& module) const;

  /// A one-dimensional float tensor, widened.
  std::vector<float> vector(const std::string& name, int64_t expected_size) const;

  /// The checks of `matrix` and `vector` that read no matrix and no scale.
  StoredMatrix locate_matrix(const std::string& module, Shape expected) const;
  const StoredTensor& locate_vector(const std::string& name, int64_t expected_size) const;

 private:
  const StoredTensor& at(const std::string& name) const;
  StoredMatrix locate_fp8(const std::string& module, Shape expected) const;

  /// Returns the names of the stacks of experts that it took apart.
  std::vector<std::string> add_file(const std::string& name);
  void add(const StoredTensor& tensor);
  void add_experts(const StoredTensor& stack, const std::vector<std::string>& projections);

  std::filesystem::path folder_;
  std::vector<std::string> files_;
  TensorMap tensors_;
  Encoding fp8_as_;
  Shape fp8_block_;
};

}  // namespace nybble
