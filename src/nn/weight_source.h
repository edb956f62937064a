#pragma once

#include <string>

#include "nn/weights.h"

namespace nybble {

/// Where streamed weights come from. Matrices are numbered among those that this rank holds.
class WeightSource {
 public:
  WeightSource() = default;
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;
  virtual ~WeightSource() = default;

  /// Whether the tensor must never leave the device.
  virtual bool stays(const TensorSpec& tensor) const { return tensor.is_vector(); }
  /// Loads tensors for good.
  virtual Block load(const BlockSpec& spec) const = 0;

  virtual Encoding encoding(const BlockSpec& block, const TensorSpec& tensor,
                            int64_t index) const = 0;
  /// Several threads may call it at once, unless the host has room for all that is streamed.
  virtual HostMatrix read(const BlockSpec& block, const TensorSpec& tensor,
                          int64_t index) const = 0;
  /// Tensors with equal keys have equal values, and share their copy on the host.
  virtual std::string key(const BlockSpec& block, const TensorSpec& tensor) const {
    return block.prefix + tensor.name;
  }
};

/// A checkpoint's files. A matrix that has been read leaves none of their pages in the process.
class CheckpointSource final : public WeightSource {
 public:
  /// With `routers`, the routers' matrices become parameters of that set. All must outlive it.
  CheckpointSource(Backend& backend, const Checkpoint& checkpoint, Parameters* routers = nullptr)
      : backend_(backend), checkpoint_(checkpoint), routers_(routers) {}

  bool stays(const TensorSpec& tensor) const override {
    return tensor.is_vector() || is_trained(tensor);
  }

  Block load(const BlockSpec& spec) const override;
  Encoding encoding(const BlockSpec& block, const TensorSpec& tensor, int64_t index) const override;
  HostMatrix read(const BlockSpec& block, const TensorSpec& tensor, int64_t index) const override;

 private:
  bool is_trained(const TensorSpec& tensor) const {
    return routers_ != nullptr && tensor.role == Role::router;
  }

  StoredMatrix locate(const BlockSpec& block, const TensorSpec& tensor, int64_t index) const;

  Backend& backend_;
  const Checkpoint& checkpoint_;
  Parameters* routers_;
};

}  // namespace nybble
