#include "nn/tensor_table.h"

#include <algorithm>

#include "core/error.h"
#include "format/matrix.h"

namespace nybble {
namespace {

FileTensor own_tensor(const BlockSpec& block, const TensorSpec& spec, int64_t expert) {
  const std::string name = block.full_name(spec, expert);
  if (spec.is_vector()) {
    return {name, {spec.shape.cols}, {{&spec, expert}}};
  }
  return {name + ".weight", {spec.shape.rows, spec.shape.cols}, {{&spec, expert}}};
}

/// The tensor that `first` is stored in, with the other entries that name it.
FileTensor shared_tensor(const BlockSpec& block, const TensorSpec& first) {
  FileTensor tensor{.name = block.prefix + first.stored_in};
  for (int64_t expert = 0; expert < first.count; ++expert) {
    for (const TensorSpec& spec : block.tensors) {
      if (spec.stored_in == first.stored_in) {
        tensor.parts.push_back({&spec, expert});
      }
    }
  }
  tensor.shape = {std::ssize(tensor.parts) / first.count * first.shape.rows, first.shape.cols};
  if (first.role == Role::routed_expert) {
    tensor.shape.insert(tensor.shape.begin(), first.count);
  }
  return tensor;
}

Interval cut_part(int64_t size, int64_t unit, int parts, int index) {
  constexpr int64_t kTile = 64;  // of Hopper's NVFP4 products
  if (unit == 0) {
    unit = size % kTile == 0 && size / kTile >= parts ? kTile : kNvfp4Block;
    return ceil_div(size, unit) >= parts ? even_part(size, parts, index, unit) : Interval{0, size};
  }
  const int64_t units = ceil_div(size, unit);
  return units >= parts ? even_part(size, parts, index, unit)
                        : Interval{index * units / parts * unit, unit};
}

}  // namespace

Piece TensorSpec::held() const {
  return placement ? placement->own() : Piece{{0, count}, {0, shape.rows}, {0, shape.cols}};
}

Piece piece_of(const TensorSpec& tensor, const Layout& layout, int rank) {
  Piece piece{{0, tensor.count}, {0, tensor.shape.rows}, {0, tensor.shape.cols}};
  const bool routed = tensor.role == Role::routed_expert;
  if (routed) {
    piece.matrices = even_part(tensor.count, layout.ep, rank / layout.etp % layout.ep);
  }
  if (tensor.cut.axis != Cut::Axis::none) {
    const int parts = routed ? layout.etp : layout.tp;
    Interval& side = tensor.cut.axis == Cut::Axis::rows ? piece.rows : piece.cols;
    side = cut_part(side.count, tensor.cut.unit, parts, rank % parts);
  }
  return piece;
}

std::vector<FileTensor> file_tensors(const BlockSpec& block) {
  std::vector<FileTensor> tensors;
  for (const TensorSpec& spec : block.tensors) {
    if (spec.stored_in.empty()) {
      for (int64_t expert = 0; expert < spec.count; ++expert) {
        tensors.push_back(own_tensor(block, spec, expert));
      }
    } else if (&*std::ranges::find(block.tensors, spec.stored_in, &TensorSpec::stored_in) ==
               &spec) {
      tensors.push_back(shared_tensor(block, spec));
    }
  }
  return tensors;
}

void TensorTable::require_own_names(const std::string& command) const {
  for (const BlockSpec& block : blocks) {
    for (const TensorSpec& spec : block.tensors) {
      require(spec.stored_in.empty(), command, " cannot write this type of model: its files keep ",
              block.prefix, spec.name, " in ", spec.stored_in,
              " and stack its experts in 3-D tensors, and other tools read no other layout");
    }
  }
}

}  // namespace nybble
