#pragma once

#include <cmath>
#include <vector>

#include "train/trainer.h"

namespace nybble {

inline std::vector<float> flat_gradients(const Trainer& trainer) {
  std::vector<float> all;
  for (const Parameter& parameter : trainer.parameters().all()) {
    const Tensor sum = trainer.gradients().find(parameter.value);
    const std::vector<float> values = trainer.model().backend().download<float>(sum);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

inline double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(actual.at(index) - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace nybble
