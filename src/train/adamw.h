#pragma once

#include <filesystem>
#include <vector>

#include "autograd/parameters.h"

namespace nybble {

struct StoredPart;

/// How the two moments are kept.
enum class MomentStorage : uint8_t {
  f32,
  bf16,  ///< in half the memory, rounded at random so that small changes are not lost
  host,  ///< f32, and in host memory whatever the parameters' Offload says
};

struct AdamWOptions {
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;       ///< on matrices; never on norms' gains or on biases
  float max_gradient_norm = 1;  ///< of all parameters together; zero: no clipping
  MomentStorage moments = MomentStorage::f32;
};

/// Adam with decoupled weight decay. On several ranks, the gradients of copies must have been
/// added.
class AdamW {
 public:
  /// The back end and the parameters must outlive it.
  AdamW(Backend& backend, Parameters& parameters, const AdamWOptions& options);

  /// Returns the gradient's norm before clipping. If that is not finite, fails and changes nothing.
  double step(const ParameterGradients& gradients, float learning_rate);

  struct Norms {
    std::vector<float> squares;  ///< by parameter
    double total = 0;
  };

  /// `step` in two parts. The norm must be finite.
  Norms measure(const ParameterGradients& gradients) const;
  void step(const ParameterGradients& gradients, float learning_rate, double norm);

  int64_t steps() const { return steps_; }

  /// A safetensors file of the moments in f32, under the parameters' names, and the step count.
  void save(const std::filesystem::path& file) const;
  void load(const std::filesystem::path& file);

 private:
  struct Moments {
    Tensor mean;
    Tensor variance;
  };

  Tensor zero_moment(Shape shape) const;
  std::vector<StoredPart> stored_moments() const;

  Backend* backend_;
  Parameters* parameters_;
  AdamWOptions options_;
  std::vector<Moments> moments_;
  int64_t steps_ = 0;
};

}  // namespace nybble
