#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "bindings.h"
#include "engine/divergence.h"
#include "models/model.h"

// What the calls that pass data through a model share.

namespace nybble {

inline ModelOptions pass_options(const std::string& device, const std::string& precision,
                                 int threads, std::optional<float> latent_norm_eps,
                                 std::optional<int64_t> weight_memory,
                                 const Communicator* ranks = nullptr) {
  return {.device = {.device = device, .activations = parse_precision(precision), .cpu = {threads}},
          .latent_norm_epsilon = latent_norm_eps,
          .memory = {.weights = {weight_memory}},
          .ranks = ranks != nullptr ? *ranks : Communicator()};
}

inline nanobind::dict as_dict(const DivergenceSummary& summary) {
  nanobind::dict figures;
  figures["tokens"] = summary.tokens;
  figures["kl"] = summary.kl;
  figures["top1_agreement"] = summary.top1_agreement;
  figures["reference_loss"] = summary.reference_loss;
  figures["loss"] = summary.loss;
  return figures;
}

}  // namespace nybble
