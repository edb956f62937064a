#pragma once

#include <filesystem>
#include <vector>

#include "autograd/parameters.h"

namespace nybble {

struct AdamWOptions {
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;       ///< on matrices; never on norms' gains or on biases
  float max_gradient_norm = 1;  ///< of all parameters together; zero: no clipping
};

/// Adam with decoupled weight decay, and f32 moments.
class AdamW {
 public:
  /// The back end and the parameters must outlive it.
  AdamW(Backend& backend, Parameters& parameters, const AdamWOptions& options);

  /// Returns the gradient's norm before clipping. If that is not finite, fails and changes nothing.
  double step(const ParameterGradients& gradients, float learning_rate);
  int64_t steps() const { return steps_; }

  /// A safetensors file of the moments, under the parameters' names, and the step count.
  void save(const std::filesystem::path& file) const;
  void load(const std::filesystem::path& file);

 private:
  struct Moments {
    Tensor mean;
    Tensor variance;
  };

  double gradient_norm(const ParameterGradients& gradients) const;
  std::vector<std::pair<std::string, Tensor>> named_moments() const;

  Backend* backend_;
  Parameters* parameters_;
  AdamWOptions options_;
  std::vector<Moments> moments_;
  int64_t steps_ = 0;
};

}  // namespace nybble
