#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "core/random.h"
#include "nn/parcel.h"

namespace nybble {
namespace {

/// One figure for each draw.
template <typename Function>
auto column(std::span<const Draw> draws, Function figure) {
  std::vector<decltype(figure(draws.front()))> values(draws.size());
  std::ranges::transform(draws, values.begin(), figure);
  return values;
}

Tensor penalized(Backend& backend, const Tensor& logits, std::span<const Draw> draws) {
  std::vector<int32_t> entries;
  for (int32_t row = 0; row < std::ssize(draws); ++row) {
    const Draw& draw = draws[row];
    if (draw.options->repetition_penalty != 1) {
      for (const Token token : std::set<Token>(draw.context.begin(), draw.context.end())) {
        entries.insert(entries.end(), {row, token});
      }
    }
  }
  if (entries.empty()) {
    return logits;
  }
  Tensor copy = backend.empty_like(logits);
  backend.convert(logits, copy);
  const auto penalty = [](const Draw& draw) { return draw.options->repetition_penalty; };
  backend.penalize(backend.upload(entries).with_cols(2), backend.upload(column(draws, penalty)),
                   copy);
  return copy;
}

}  // namespace

void SamplingOptions::check() const {
  // Below this, a logit divided by the temperature could overflow.
  constexpr float kLowestTemperature = 1e-6F;
  require(temperature == 0 || (std::isfinite(temperature) && temperature >= kLowestTemperature),
          "temperature must be 0 or at least 1e-6, not ", temperature);
  require(top_k >= 0, "top_k must be 0 (no limit) or more, not ", top_k);
  require(top_p > 0 && top_p <= 1, "top_p must be above 0 and at most 1, not ", top_p);
  require(min_p >= 0 && min_p <= 1, "min_p must be from 0 to 1, not ", min_p);
  require(std::isfinite(repetition_penalty) && repetition_penalty > 0,
          "repetition_penalty must be positive, not ", repetition_penalty);
}

Drawn sample(const Context& ctx, const Tensor& logits, std::span<const Draw> draws) {
  Backend& backend = *ctx.backend;
  Sampling sampling;
  ScoredLogits scored{.logits = logits};
  Parcel parcel;
  const auto each = [&](Tensor& row, auto figure) { parcel.add(row, column(draws, figure)); };
  each(sampling.temperatures, [](const Draw& draw) { return draw.options->temperature; });
  each(sampling.top_k, [&](const Draw& draw) {
    return static_cast<int32_t>(std::min(draw.options->top_k, logits.cols()));
  });
  each(sampling.top_p, [](const Draw& draw) { return draw.options->top_p; });
  each(sampling.min_p, [](const Draw& draw) { return draw.options->min_p; });
  each(sampling.uniforms,
       [](const Draw& draw) { return random_uniform(draw.options->seed, draw.context.size()); });
  each(scored.temperatures, [](const Draw& draw) {
    return draw.options->temperature > 0 ? draw.options->temperature : 1.0F;
  });
  parcel.send(backend);

  // The tokens and their scores lie together, so that the host waits only once.
  const Tensor results = backend.empty(DType::i32, {4, logits.rows()});
  const auto figures = [&](int64_t row) {
    return results.row_range(row, 1).with_dtype(DType::f32);
  };
  scored.tokens = results.row_range(0, 1);
  backend.sample(penalized(backend, logits, draws), sampling, scored.tokens);
  backend.score_tokens(scored, {figures(1), figures(2), figures(3)});

  const std::vector<int32_t> words = backend.download<int32_t>(results.row_range(0, 2));
  Drawn drawn;
  for (size_t row = 0; row < draws.size(); ++row) {
    drawn.tokens.push_back(words[row]);
    drawn.logprobs.push_back(std::bit_cast<float>(words[draws.size() + row]));
  }
  require(std::ranges::none_of(drawn.logprobs, [](float value) { return std::isnan(value); }),
          "the model's logits are not finite: its weights or its adapter's are damaged");
  return drawn;
}

}  // namespace nybble
