#pragma once

#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "nn/tensor_table.h"

namespace nybble {

/// A matrix or vector that the model reads.
struct UsedTensor {
  std::string name;  ///< a matrix's module, or a vector's tensor
  const TensorSpec* spec = nullptr;
  StoredMatrix stored;  ///< a vector is a plain weight
};

struct UnusedTensor {
  const StoredTensor* tensor = nullptr;
  std::string reason;
};

/// A checkpoint's tensors set against a model's table. It points into both.
struct Inventory {
  std::vector<UsedTensor> used;  ///< in the table's order
  std::vector<UnusedTensor> unused;
  std::vector<std::string> problems;  ///< tensors that are missing, misshapen or unexplained

  /// Fails with the first problems, if there are any.
  void require_sound() const;
};

/// Some checkpoints hold their prediction layer in a file that the index does not list.
void include_unlisted_spares(Checkpoint& checkpoint, const TensorTable& table);

Inventory take_inventory(const Checkpoint& checkpoint, const TensorTable& table);

/// Fails unless every tensor of the table is there, and every other tensor is accounted for.
void check_inventory(const Checkpoint& checkpoint, const TensorTable& table);

}  // namespace nybble
