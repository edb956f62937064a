#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "nn/tensor_table.h"
#include "ops/matmul.h"

namespace nybble {

/// A layer's routed experts' work on some tokens, with no gradient.
struct ExpertWork {
  Tensor x;
  ExpertOrder order;
  /// Gives a row for each row of an order, which may be that of only some of the experts.
  std::function<Tensor(const ExpertOrder&)> mlp;
  bool plain = false;  ///< that is the bare weights' products, with no adapter and no rounded input
};

/// One BlockSpec's tensors on the device, under the same names.
struct Block {
  std::map<std::string, Matrix, std::less<>> matrices;
  std::map<std::string, Tensor, std::less<>> vectors;  ///< f32
  /// Optional: does the work in parts, so that experts that are here need not wait for the others.
  std::function<Tensor(const ExpertWork&)> run_experts;

  int64_t bytes() const;
};

/// Where a model gets its weights. The model asks for a block each time that it runs a layer, in
/// either direction, and lets go of it afterwards; so a store need not hold them all at once.
class WeightStore {
 public:
  WeightStore() = default;
  WeightStore(const WeightStore&) = delete;
  WeightStore& operator=(const WeightStore&) = delete;
  virtual ~WeightStore() = default;

  virtual std::shared_ptr<const Block> block(size_t index) const = 0;
  /// The most that it holds at once.
  virtual int64_t bytes() const = 0;

  /// Whether a block's weights are in place only until another block is asked for.
  virtual bool streams() const { return false; }
  /// Says that all of this block will be needed next.
  virtual void prefetch(size_t /*index*/) const {}
};

/// With `trainable`, the block's tensors become parameters of that set.
Block load_block(Backend& backend, const Checkpoint& checkpoint, const BlockSpec& spec,
                 Parameters* trainable);

/// Loads every block once. With `trainable`, the tensors become parameters of that set.
std::unique_ptr<WeightStore> load_resident(Backend& backend, const Checkpoint& checkpoint,
                                           const TensorTable& table, Parameters* trainable);

/// The name of the checkpoint tensor, and of the parameter, that holds a table entry's values.
std::string parameter_name(const BlockSpec& block, const TensorSpec& tensor, int64_t expert);

}  // namespace nybble
