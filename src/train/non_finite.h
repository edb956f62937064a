#pragma once

// Finding where a NaN or an infinity arose. The answers complete "It arose ...".

#include <span>
#include <string>

#include "models/model.h"

namespace nybble {

bool all_finite(std::span<const float> values);

/// Runs `tokens` again, and names the first linear layer whose input is spoiled.
std::string find_non_finite_state(const Model& model, const Adapter* adapter,
                                  std::span<const Token> tokens);

/// From the squared norm of each parameter's gradient.
std::string find_non_finite_gradient(const Parameters& parameters, std::span<const float> squares);

}  // namespace nybble
