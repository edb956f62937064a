#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/offload.h"
#include "backend/backend.h"
#include "comm/placement.h"

namespace nybble {

/// A tensor that training may change; on several ranks, this one's piece of it.
struct Parameter {
  /// Its name in files; for a stack of experts, the name of each equal run of rows.
  std::vector<std::string> names;
  Tensor value;   ///< what the model computes with
  Tensor master;  ///< f32, which `value` is rounded from; `value` itself if that is f32
  bool is_vector = false;
  std::shared_ptr<const Placement> placement;  ///< null on one rank
  std::vector<std::string> whole_names;        ///< those of all ranks

  /// The rows of `tensor`, which has this parameter's shape, that go by names[index].
  Tensor part(const Tensor& tensor, size_t index) const;

  /// Of the matrix that each name stands for in files.
  Shape whole_shape() const;
  /// Whether this rank has some of whole_names[index].
  bool holds(size_t index) const;
  /// All that goes by whole_names[index] in such a `tensor`: see Placement::gather.
  std::vector<float> gather(Backend& backend, const Tensor& tensor, size_t index) const;
  /// Writes this rank's piece of those f32 values, which may have any alignment, if it has one.
  void scatter(Backend& backend, const void* whole, const Tensor& tensor, size_t index) const;
};

/// Any f32 or bf16 tensor's values.
std::vector<float> read_floats(Backend& backend, const Tensor& tensor);

/// The parameters of an adapter or of a trainable model.
class Parameters {
 public:
  /// Compares equal for as long as the values stay the same.
  using Revision = std::shared_ptr<const void>;

  /// With `keep_master` false, only the rounded values are held, which is enough for inference.
  Parameters(DType dtype, bool keep_master, Offload offload = {})
      : dtype_(dtype), keep_master_(keep_master), offload_(offload) {}

  /// Adds an uninitialized stack of one matrix for each name, and returns its value. With a
  /// `placement`, that is this rank's piece of the stack.
  Tensor add_matrices(Backend& backend, std::vector<std::string> names, Shape shape,
                      std::shared_ptr<const Placement> placement = nullptr);
  /// The same for a vector, which stays in f32.
  Tensor add_vector(Backend& backend, const std::string& name, int64_t size,
                    std::shared_ptr<const Placement> placement = nullptr);

  /// `values` are a whole matrix's, of which this rank keeps its piece.
  void write(Backend& backend, const std::string& name, const std::vector<float>& values);
  /// A whole matrix. On several ranks, all call it: see Placement::gather.
  std::vector<float> read(Backend& backend, const std::string& name) const;
  /// Whether this rank has some of it.
  bool holds(const std::string& name) const;
  /// The place in `all` of its parameter.
  size_t index_of(const std::string& name) const { return places_.at(name).parameter; }

  std::span<const Parameter> all() const { return parameters_; }
  bool trainable() const { return keep_master_; }
  const Offload& offload() const { return offload_; }
  /// The values that this rank holds, and those of the whole.
  int64_t count() const;
  int64_t whole_count() const;
  /// Those that hold the pieces.
  Communicator ranks() const;

  const Revision& revision() const { return revision_; }
  void mark_changed() { revision_ = std::make_shared<char>(); }

 private:
  struct Place {
    size_t parameter = 0;
    size_t part = 0;  ///< among its whole_names
  };

  Tensor add(Parameter parameter);

  DType dtype_;
  bool keep_master_;
  Offload offload_;
  std::vector<Parameter> parameters_;
  std::map<std::string, Place> places_;
  Revision revision_ = std::make_shared<char>();
};

/// An f32 sum for each parameter. A tensor is being trained exactly when it has one here.
class ParameterGradients {
 public:
  ParameterGradients(Backend& backend, std::span<const Parameter> parameters, bool on_host = false);

  /// The sum for the parameter whose value is `value`; absent for any other tensor.
  Tensor find(const Tensor& value) const;
  void zero(Backend& backend) const;
  /// The ranks that hold the same piece of a parameter each have a part of its gradient. This gives
  /// all of them the total.
  void add_copies(Backend& backend, std::span<const Parameter> parameters) const;

  bool on_host() const { return on_host_; }
  /// Makes `sum` the one for `value`. A copy of these sums can so stand in for some of them.
  void replace(const Tensor& value, const Tensor& sum) { sums_.at(value.data()) = sum; }

 private:
  std::unordered_map<const void*, Tensor> sums_;
  bool on_host_;
};

/// The device's arena, or the host's, whose tensors kernels also reach.
const Arena& arena_of(Backend& backend, bool on_host);

}  // namespace nybble
