#include "engine/score_sheet.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "nn/parcel.h"

namespace nybble {
namespace {

// The parts: the tokens, their log-probabilities, the top tokens, theirs, and the chosen ones'.
constexpr int64_t kLogprobs = 1;
constexpr int64_t kTop = 2;

}  // namespace

ScoreSheet::ScoreSheet(Backend& backend, std::span<const Row> rows, int64_t vocabulary)
    : backend_(&backend), rows_(std::ssize(rows)) {
  std::vector<float> temperatures;
  for (const Row& row : rows) {
    temperatures.push_back(row.temperature);
    if (row.options != nullptr) {
      top_ = std::max(top_, std::min(row.options->top, vocabulary));
      chosen_ = std::max(chosen_, std::ssize(row.options->chosen));
    }
  }
  std::vector<Token> chosen(rows_ * chosen_);
  for (int64_t row = 0; row < rows_; ++row) {
    if (rows[row].options != nullptr) {
      std::ranges::copy(rows[row].options->chosen, chosen.begin() + row * chosen_);
    }
  }
  Parcel parcel;
  parcel.add(temperatures_, temperatures);
  parcel.add(chosen_tokens_, chosen);
  parcel.send(backend);
  memory_ = backend.empty(DType::i32, {kTop + 2 * top_ + chosen_, rows_});
}

void ScoreSheet::score(const Tensor& logits) {
  const Tensor log_sum_exp = backend_->empty(DType::f32, {1, rows_});
  const auto pick = [&](const Tensor& tokens, int64_t first) {
    backend_->pick_logprobs({logits, tokens, temperatures_},
                            part(first, tokens.cols()).with_dtype(DType::f32), log_sum_exp);
  };
  pick(part(0, 1), kLogprobs);
  if (top_ > 0) {
    backend_->top_tokens(logits, part(kTop, top_));
    pick(part(kTop, top_), kTop + top_);
  }
  if (chosen_ > 0) {
    pick(chosen_tokens_.with_cols(chosen_), kTop + 2 * top_);
  }
  read_ = backend_->start_read(memory_);
}

void ScoreSheet::wait() {
  words_.resize(memory_.size());
  read_(words_.data());
}

bool ScoreSheet::append(int64_t row, const LogprobOptions& options, Scored& scored) const {
  const auto figure = [&](int64_t first, int64_t width, int64_t column) {
    return std::bit_cast<float>(word(first, width, row, column));
  };
  const float logprob = figure(kLogprobs, 1, 0);
  if (std::isnan(logprob)) {
    return false;
  }
  scored.tokens.push_back(token(row));
  scored.logprobs.push_back(logprob);
  if (options.top > 0) {
    auto& top = scored.top.emplace_back();
    for (int64_t rank = 0; rank < std::min(options.top, top_); ++rank) {
      top.emplace_back(word(kTop, top_, row, rank), figure(kTop + top_, top_, rank));
    }
  }
  if (!options.chosen.empty()) {
    auto& chosen = scored.chosen.emplace_back();
    for (int64_t column = 0; column < std::ssize(options.chosen); ++column) {
      chosen.push_back(figure(kTop + 2 * top_, chosen_, column));
    }
  }
  return true;
}

Tensor ScoreSheet::part(int64_t first, int64_t width) const {
  return memory_.row_range(first, width).with_cols(width);
}

int32_t ScoreSheet::word(int64_t first, int64_t width, int64_t row, int64_t column) const {
  return words_[first * rows_ + row * width + column];
}

}  // namespace nybble
