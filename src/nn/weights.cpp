#include "nn/weights.h"

#include "format/codecs.h"
#include "nn/held_tensors.h"
#include "nn/resident_weights.h"

namespace nybble {
namespace {

class BlockLoader {
 public:
  BlockLoader(Backend& backend, const Checkpoint& checkpoint, Parameters* trainable)
      : backend_(backend), checkpoint_(checkpoint), trainable_(trainable) {}

  Block load(const BlockSpec& spec) const {
    Block block;
    for (const TensorSpec& tensor : spec.tensors) {
      if (tensor.is_vector()) {
        block.vectors[tensor.name] = vector(spec, tensor);
      } else if (trainable_ != nullptr) {
        block.matrices[tensor.name] = trainable_matrix(spec, tensor);
      } else {
        block.matrices[tensor.name] = frozen_matrix(spec, tensor);
      }
    }
    return block;
  }

 private:
  Tensor vector(const BlockSpec& spec, const TensorSpec& tensor) const {
    Tensor value = trainable_ != nullptr
                       ? trainable_->add_vector(backend_, spec.full_name(tensor), tensor.shape.cols,
                                                tensor.placement)
                       : backend_.arena().persistent(DType::f32, tensor.held_shape());
    backend_.write(held_vector(checkpoint_, spec, tensor).data(), value);
    return value;
  }

  Matrix frozen_matrix(const BlockSpec& spec, const TensorSpec& tensor) const {
    return {backend_.load_weight(held_matrices(checkpoint_, spec, tensor))};
  }

  Matrix trainable_matrix(const BlockSpec& spec, const TensorSpec& tensor) const {
    std::vector<std::string> names;
    names.reserve(tensor.count);
    for (int64_t expert = 0; expert < tensor.count; ++expert) {
      names.push_back(parameter_name(spec, tensor, expert));
    }
    const Tensor stacked =
        trainable_->add_matrices(backend_, names, tensor.shape, tensor.placement);
    const Interval held = tensor.held().matrices;
    for (int64_t expert = held.begin; expert < held.end(); ++expert) {
      const HostMatrix stored = checkpoint_.matrix(spec.full_name(tensor, expert), tensor.shape);
      require(stored.encoding != Encoding::nvfp4, names[expert],
              " is quantized, so it cannot be trained in full: train an adapter");
      trainable_->write(backend_, names[expert], decode_matrix(stored));
    }
    return {backend_.view_weight(stacked, held.count), stacked};
  }

  Backend& backend_;
  const Checkpoint& checkpoint_;
  Parameters* trainable_;
};

}  // namespace

int64_t Block::bytes() const {
  int64_t total = 0;
  for (const auto& [name, matrix] : matrices) {
    total += matrix.weight->bytes();
  }
  for (const auto& [name, vector] : vectors) {
    total += vector.bytes();
  }
  return total;
}

Block load_block(Backend& backend, const Checkpoint& checkpoint, const BlockSpec& spec,
                 Parameters* trainable) {
  return BlockLoader(backend, checkpoint, trainable).load(spec);
}

std::unique_ptr<WeightStore> load_resident(Backend& backend, const Checkpoint& checkpoint,
                                           const TensorTable& table, Parameters* trainable) {
  auto weights = std::make_unique<ResidentWeights>();
  for (const BlockSpec& spec : table.blocks) {
    weights->add(load_block(backend, checkpoint, spec, trainable));
  }
  return weights;
}

std::string parameter_name(const BlockSpec& block, const TensorSpec& tensor, int64_t expert) {
  return block.full_name(tensor, expert) + (tensor.is_vector() ? "" : ".weight");
}

}  // namespace nybble
