#pragma once

#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {

/// The distribution of one row of logits at a temperature.
class Softmax {
 public:
  Softmax(const Kernels& kernels, const float* logits, int64_t count, float temperature)
      : scale_(1 / temperature),
        top_(kernels.softmax->largest(logits, count)),
        moments_(kernels.softmax->moments(logits, count, top_, scale_)),
        log_mass_(std::log(moments_.mass)) {}

  float logprob(float logit) const { return (logit - top_) * scale_ - log_mass_; }
  float entropy() const { return log_mass_ - moments_.weighted / moments_.mass; }
  float log_sum_exp() const { return top_ * scale_ + log_mass_; }

 private:
  float scale_;
  float top_;
  Moments moments_;
  float log_mass_;
};

}  // namespace nybble::cpu
