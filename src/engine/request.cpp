#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "engine/routes.h"

namespace nybble {
namespace {

void check_token(Token token, int64_t vocabulary, const char* option) {
  require(token >= 0 && token < vocabulary, option, " holds the token id ", token,
          ", outside the model's vocabulary of ", vocabulary);
}

void check_sampling(const SamplingOptions& options, int64_t vocabulary) {
  // Beyond these, an adjusted logit divided by the temperature could overflow.
  constexpr float kLowestTemperature = 1e-6F;
  constexpr float kLargestAddend = 1e12F;
  const auto check_addend = [&](float addend, const char* option) {
    require(std::abs(addend) <= kLargestAddend, option, " must be from -1e12 to 1e12, not ",
            addend);
  };

  const float temperature = options.temperature;
  require(temperature == 0 || (std::isfinite(temperature) && temperature >= kLowestTemperature),
          "temperature must be 0 or at least 1e-6, not ", temperature);
  require(options.top_k >= 0, "top_k must be 0 (no limit) or more, not ", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1, "top_p must be above 0 and at most 1, not ",
          options.top_p);
  require(options.min_p >= 0 && options.min_p <= 1, "min_p must be from 0 to 1, not ",
          options.min_p);
  require(std::isfinite(options.repetition_penalty) && options.repetition_penalty > 0,
          "repetition_penalty must be positive, not ", options.repetition_penalty);
  check_addend(options.frequency_penalty, "frequency_penalty");
  check_addend(options.presence_penalty, "presence_penalty");
  for (const auto& [token, bias] : options.logit_bias) {
    check_token(token, vocabulary, "logit_bias");
    check_addend(bias, "a logit_bias");
  }
}

void check_logprobs(const LogprobOptions& options, int64_t vocabulary, int64_t prompt) {
  require(options.top >= 0 && options.top <= LogprobOptions::kMostTop,
          "top_logprobs must be from 0 to ", LogprobOptions::kMostTop, ", not ", options.top);
  require(std::ssize(options.chosen) <= LogprobOptions::kMostChosen, "at most ",
          LogprobOptions::kMostChosen, " tokens can be chosen for log-probabilities, not ",
          options.chosen.size());
  for (const Token token : options.chosen) {
    check_token(token, vocabulary, "the list of tokens chosen for log-probabilities");
  }
  const int64_t from = options.prompt_from.value_or(1);
  require(from >= 1 && from <= prompt, "the prompt's log-probabilities can start from 1 to ",
          prompt, ", not at ", from);
}

template <typename T>
void move_to_end(std::vector<T>& from, std::vector<T>& to) {
  std::ranges::move(from, std::back_inserter(to));
}

void check_selected_keys(const ModelConfig& config, int64_t tokens) {
  constexpr int64_t kMostKeys = int64_t{1} << 30;
  require(config.indexer.has_value(), "this model has no indexer whose choices could be reported");
  const int64_t most = kMostKeys / keys_per_token(config);
  require(tokens <= most, "the indexer's choices can be reported for ", most,
          " tokens of this model, and the prompt and its reply may have ", tokens);
}

}  // namespace

void Request::check(const Model& model, int64_t context) const {
  const int64_t vocabulary = model.config().vocabulary;
  model.check_sequence(prompt, "a prompt");
  require(max_tokens >= 0, "max_tokens cannot be ", max_tokens);
  require(std::ssize(prompt) + std::min<int64_t>(max_tokens, 1) <= context, "a prompt of ",
          prompt.size(), " tokens fills the whole context of ", context);
  require(min_tokens >= 0 && min_tokens <= max_tokens, "min_tokens must be from 0 to max_tokens (",
          max_tokens, "), not ", min_tokens);
  for (const Token token : stop_tokens) {
    check_token(token, vocabulary, "stop_tokens");
  }
  require(
      min_tokens == 0 || std::ssize(std::set(stop_tokens.begin(), stop_tokens.end())) < vocabulary,
      "min_tokens cannot be met, since every token is a stop token");
  check_sampling(sampling, vocabulary);
  check_logprobs(logprobs, vocabulary, std::ssize(prompt));
  require(!routed_experts || std::ranges::count(model.config().mixture.layers, true) > 0,
          "this model has no routed experts to report");
  require(!traced() || model.pipeline().stages() == 1,
          "a model in pipeline stages reports neither routed experts nor selected keys");
  if (selected_keys) {
    check_selected_keys(model.config(),
                        std::ssize(prompt) + std::min(max_tokens, context - std::ssize(prompt)));
  }
}

void Scored::extend(Scored later) {
  move_to_end(later.tokens, tokens);
  move_to_end(later.logprobs, logprobs);
  move_to_end(later.top, top);
  move_to_end(later.chosen, chosen);
}

void Event::merge(Event later) {
  prompt.extend(std::move(later.prompt));
  finish = later.finish;
  error = std::move(later.error);
  cached_tokens = later.cached_tokens;
  drafts = later.drafts;
  routed_experts = std::move(later.routed_experts);
  selected_keys = std::move(later.selected_keys);
  extend(std::move(later));
}

}  // namespace nybble
