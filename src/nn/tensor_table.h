#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/placement.h"
#include "core/tensor.h"

namespace nybble {

/// What a tensor is for. Quantization recipes and adapter targets choose by it.
enum class Role : uint8_t {
  embedding,
  head,
  attention,
  indexer,
  dense_mlp,
  router,
  shared_expert,
  routed_expert,
  gain,  ///< a norm's weight
  bias,
};

constexpr const char* kEmbeddingName = "model.embed_tokens";
constexpr const char* kHeadName = "lm_head";

/// How ranks divide a tensor: a routed expert's among Layout::etp of them, any other among
/// Layout::tp. By default each holds it whole.
struct Cut {
  enum class Axis : uint8_t { none, rows, cols };

  Axis axis = Axis::none;
  /// What stays together, such as a head. With fewer units than ranks, several hold each.
  /// Zero is for an MLP's width, which is cut between NVFP4's blocks, or not at all if too narrow.
  int64_t unit = 0;

  static Cut rows(int64_t unit = 0) { return {Axis::rows, unit}; }
  static Cut cols(int64_t unit = 0) { return {Axis::cols, unit}; }
};

/// One row of a family's table: a matrix, a matrix for each expert, or a vector.
struct TensorSpec {
  /// Within its block: a matrix's module ("self_attn.o_proj", "mlp.experts.*.up_proj"), or a
  /// vector's tensor ("input_layernorm.weight").
  std::string name;
  Role role = Role::attention;
  Shape shape;        ///< [out, in], or [1, size] for a vector
  int64_t count = 1;  ///< the experts that the `*` in the name stands for
  /// Empty if files keep each matrix under its own name. Otherwise the tensor that they keep it in,
  /// within its block: one for all experts, in which the entries that name it alternate.
  std::string stored_in;
  Cut cut;
  std::shared_ptr<const Placement> placement;  ///< null unless the model is on several ranks

  bool is_vector() const { return role == Role::gain || role == Role::bias; }

  /// What this rank holds.
  Piece held() const;
  Shape held_shape() const { return held().shape(); }
  int64_t held_count() const { return held().matrices.count; }
};

/// What `rank` holds of it under a layout that fits the model.
Piece piece_of(const TensorSpec& tensor, const Layout& layout, int rank);

/// Tensors that are needed together: one decoder layer's, or those outside the layers.
struct BlockSpec {
  std::string prefix;  ///< "model.layers.3.", or empty
  std::vector<TensorSpec> tensors;

  void add_linear(const TensorSpec& matrix, bool biased) {
    tensors.push_back(matrix);
    if (biased) {
      const Cut cut = matrix.cut.axis == Cut::Axis::rows ? Cut::cols(matrix.cut.unit) : Cut();
      tensors.push_back({matrix.name + ".bias", Role::bias, {1, matrix.shape.rows}, 1, "", cut});
    }
  }

  /// The name that a checkpoint gives `tensor`, or its matrix for `expert`.
  std::string full_name(const TensorSpec& tensor, int64_t expert = 0) const {
    std::string name = prefix + tensor.name;
    if (const size_t star = name.find('*'); star != std::string::npos) {
      name.replace(star, 1, std::to_string(expert));
    }
    return name;
  }
};

/// One tensor of an unquantized weight file.
struct FileTensor {
  struct Part {
    const TensorSpec* spec = nullptr;
    int64_t expert = 0;
  };

  std::string name;
  std::vector<int64_t> shape;
  std::vector<Part> parts;  ///< whose elements lie in it end to end
};

/// How the family's files store the block. The result points into it.
std::vector<FileTensor> file_tensors(const BlockSpec& block);

/// Tensors that a checkpoint may hold although the model does not read them.
struct Spare {
  std::string prefix;
  std::string reason;
};

/// Every tensor of one model. It drives loading, accounting, export and adapter names.
struct TensorTable {
  /// The layers in order, and last the embedding, the final norm and the head.
  std::vector<BlockSpec> blocks;
  std::vector<Spare> spares;

  /// Fails if some matrix is `stored_in` another tensor, saying that `command` cannot write that.
  void require_own_names(const std::string& command) const;
};

}  // namespace nybble
