#include "engine/job.h"

#include <algorithm>
#include <utility>

namespace nybble {

Job::Job(Request asked, SharedAdapter shared, int64_t context_length, int64_t draft_steps)
    : request(std::move(asked)),
      adapter(std::move(shared)),
      limit(std::min(request.max_tokens, context_length - prompt_size())),
      drafts(draft_steps) {
  if (request.sampling.repetition_penalty != 1 && request.sampling.penalize_prompt) {
    for (const Token token : request.prompt) {
      counts[token] = 0;
    }
  }
}

Sharing Job::sharing() const {
  Sharing sharing{.space = str(adapter ? adapter->identity : "", "/", request.cache_key)};
  if (request.traced()) {
    sharing.tokens = 0;
  } else if (request.logprobs.prompt_from) {
    sharing.tokens = *request.logprobs.prompt_from - 1;
  }
  return sharing;
}

int64_t Job::unscored() const {
  const auto& from = request.logprobs.prompt_from;
  return from && generated == 0 && !damaged ? *from + std::ssize(prompt.tokens) : prompt_size();
}

Draw Job::draw(int64_t ahead) const {
  Draw draw{.options = &request.sampling,
            .position = prompt_size() + generated + ahead,
            .counts = &counts,
            .drafts = std::span(drafts).first(ahead)};
  if (generated + ahead < request.min_tokens) {
    draw.banned = request.stop_tokens;
  }
  if (ahead == 0) {
    draw.mask = mask;
  }
  return draw;
}

ScoreSheet::Row Job::sheet_row() const {
  const float temperature = request.sampling.temperature;
  return {temperature > 0 ? temperature : 1, &request.logprobs};
}

Finish Job::count(Token token) {
  ++generated;
  if (request.sampling.penalizes()) {
    ++counts[token];
  }
  if (std::ranges::count(request.stop_tokens, token) > 0) {
    return Finish::stop;
  }
  return generated == limit ? Finish::length : Finish::none;
}

}  // namespace nybble
