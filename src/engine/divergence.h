#pragma once

// How far one model's next-token distributions lie from another's.

#include <cstdint>
#include <span>
#include <vector>

#include "engine/packs.h"

namespace nybble {

/// A model as it is to be run.
struct AdaptedModel {
  const Model* model = nullptr;
  const Adapter* adapter = nullptr;

  /// The normalized final states that predict each pack's targets.
  std::vector<Tensor> states(std::span<const Pack> packs, int64_t batch_tokens) const;
  Tensor logits(const Tensor& states) const;
};

/// An entry for each target.
struct Divergences {
  std::vector<float> kl;  ///< KL(reference ‖ candidate), in nats
  std::vector<float> reference_logprobs;
  std::vector<float> logprobs;
  std::vector<uint8_t> agreements;  ///< whether the two have the same likeliest token

  void append(const Divergences& more);
  Divergences slice(size_t begin, size_t count) const;
};

/// Means over targets.
struct DivergenceSummary {
  int64_t tokens = 0;
  double kl = 0;
  double top1_agreement = 0;
  double reference_loss = 0;  ///< of minus the log-probability
  double loss = 0;
};

DivergenceSummary summarize(std::span<const Divergences> parts);

/// The figures of each example. The models need one vocabulary, and may be on different devices.
std::vector<Divergences> divergences(const AdaptedModel& reference, const AdaptedModel& candidate,
                                     std::span<const Example> examples,
                                     int64_t batch_tokens = 4096);

/// The same from normalized final states, a row for each target, on their own models' back ends.
Divergences divergences_of_states(const AdaptedModel& reference, const Tensor& reference_states,
                                  const AdaptedModel& candidate, const Tensor& states,
                                  std::span<const Token> targets);

// The parts of those, for callers that make a loss of them.

void require_one_vocabulary(const Model& reference, const Model& candidate);

struct RowRange {
  int64_t begin = 0;
  int64_t count = 0;
};

/// The rows that go through a head at once, so that a whole batch's logits never exist.
std::vector<RowRange> head_chunks(const Model& model, int64_t rows);

/// Rows of a candidate's logits, and what is wanted of them.
struct CandidateLogits {
  Backend* backend = nullptr;
  Tensor logits;
  std::span<const Token> targets;
  Tensor gradient;  ///< optional, an activation: receives that of `weight` times the summed KL
  float weight = 1;

  /// The targets' log-probabilities, with scoring's bits.
  std::vector<float> logprobs() const;
  /// The `count` likeliest tokens of each row, best first.
  std::vector<Token> likeliest(int64_t count) const;
};

/// Compares them with the logits of the reference's states for the same rows.
Divergences compare_logits(const AdaptedModel& reference, const Tensor& reference_states,
                           const CandidateLogits& candidate);

}  // namespace nybble
