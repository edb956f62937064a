#include "compress/input_statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace nybble {
namespace {

/// An input scale covers this many times the largest input seen.
constexpr float kLeastHeadroom = 1.25F;
constexpr float kMostHeadroom = 16;
/// And within those bounds, this many times a typical token's. E4M3's normal values span a factor
/// of 28,672, so blocks down to a 28th of that token's largest keep their full precision.
constexpr float kTypicalHeadroom = 1024;

/// The pooled moments count as this many of an expert's own tokens, for each column of a span.
constexpr float kPooledTokens = 0.5F;
/// Correlations are halved at this many tokens for each column of a span.
constexpr float kHalvingTokens = 0.25F;
/// However many tokens there are, other text differs from them. This and the ridge were chosen on
/// both kinds of text, for a pretrained model.
constexpr float kLeastShrinkage = 0.2F;
/// The diagonal gains this share of its median, and as much as this many typical tokens would add.
constexpr float kRidge = 0.3F;
constexpr float kRidgeTokens = 8;

/// Makes sums over `tokens` into an estimate that holds for other tokens too. The damping goes by
/// the diagonal's median, since a few huge channels often make up nearly all of its mean.
void shrink(std::vector<float>& moments, int64_t width, float tokens) {
  std::vector<float> diagonal(width);
  for (int64_t i = 0; i < width; ++i) {
    diagonal[i] = moments[i * (width + 1)];
  }
  std::vector<float> sorted = diagonal;
  std::ranges::sort(sorted);
  const float typical = std::max(sorted[width / 2], 1e-12F * sorted.back());
  const bool blank = !std::isnormal(typical);
  const float halving = kHalvingTokens * static_cast<float>(width);
  const float kept = 1 - std::max(kLeastShrinkage, halving / (halving + tokens));
  const float factor = blank ? 0 : kept / typical;
  for (float& moment : moments) {
    moment *= factor;
  }
  for (int64_t i = 0; i < width; ++i) {
    moments[i * (width + 1)] = blank ? 1 : diagonal[i] / typical + kRidge + kRidgeTokens / tokens;
  }
}

void add_counts(const Communicator& ranks, std::span<int64_t> counts) {
  const std::vector<int64_t> all =
      ranks.all_gather_values(std::vector(counts.begin(), counts.end()));
  std::ranges::fill(counts, 0);
  for (size_t index = 0; index < all.size(); ++index) {
    counts[index % counts.size()] += all[index];
  }
}

}  // namespace

InputStatistics::InputStatistics(Backend& backend, int64_t experts, int64_t width, int64_t span)
    : backend_(backend), tokens_(experts) {
  if (span == 0) {
    return;
  }
  const int64_t affordable = kMostMomentBytes / (experts * width * size_of(DType::f32));
  const int64_t widest = std::max(std::min(span, affordable) / kNvfp4Block, int64_t{1});
  const int64_t blocks = width / kNvfp4Block;
  const int64_t even = ceil_div(blocks, ceil_div(blocks, widest)) * kNvfp4Block;
  for (int64_t begin = 0; begin < width; begin += even) {
    const int64_t size = std::min(even, width - begin);
    moments_.push_back(backend.arena().persistent(DType::f32, {experts * size, size}));
    backend.zero(moments_.back());
  }
}

void InputStatistics::add(const Context& ctx, const Tensor& x, const Grouping& grouping) {
  shared_input_ = static_cast<bool>(grouping.tokens);
  int64_t begin = 0;
  for (const Tensor& moments : moments_) {
    const int64_t size = moments.cols();
    Tensor strip = x;
    if (size < x.cols()) {
      strip = ctx.empty({x.rows(), size});
      backend_.copy_columns(x, begin, size, strip, 0);
    }
    if (shared_input_) {
      const Tensor by_token = std::exchange(strip, ctx.empty({grouping.tokens.size(), size}));
      backend_.gather_rows(by_token, grouping.tokens, strip);
    }
    backend_.matmul_weight_gradient(strip, strip, {.expert_offsets = grouping.offsets}, moments);
    begin += size;
  }

  const std::vector<int32_t> offsets =
      grouping.offsets ? backend_.download<int32_t>(grouping.offsets)
                       : std::vector<int32_t>{0, static_cast<int32_t>(x.rows())};
  for (size_t expert = 0; expert < tokens_.size(); ++expert) {
    tokens_[expert] += offsets[expert + 1] - offsets[expert];
  }
  add_range(x);
}

void InputStatistics::add_ranks(const Communicator& ranks) {
  constexpr int64_t kPieceSize = int64_t{1} << 24;
  if (ranks.size() == 1) {
    return;
  }
  for (const Tensor& moments : moments_) {
    for (int64_t begin = 0; begin < moments.size(); begin += kPieceSize) {
      const Tensor piece =
          moments.with_cols(1).row_range(begin, std::min(kPieceSize, moments.size() - begin));
      backend_.convert(ranks.sum(piece), piece);
    }
  }
  add_counts(ranks, tokens_);
  add_counts(ranks, rows_by_exponent_);
  largest_ = std::ranges::max(ranks.all_gather_values(std::vector{largest_}));
}

void InputStatistics::add_range(const Tensor& x) {
  const Tensor norms = backend_.empty(DType::f32, {1, x.rows()});
  const Tensor maxima = backend_.empty_like(norms);
  backend_.row_norms(x, norms, maxima);
  for (const float value : backend_.download<float>(maxima)) {
    largest_ = std::max(largest_, value);
    ++rows_by_exponent_[std::bit_cast<uint32_t>(value) >> 23 & 0xFFU];
  }
  // A maximum may pass over a NaN, and a norm cannot.
  const auto is_finite = [](float norm) { return std::isfinite(norm); };
  if (!std::ranges::all_of(backend_.download<float>(norms), is_finite)) {
    largest_ = INFINITY;
  }
}

float InputStatistics::limit() const {
  const int64_t rows = std::reduce(rows_by_exponent_.begin(), rows_by_exponent_.end());
  uint32_t exponent = 0;
  for (int64_t below = rows_by_exponent_[0]; 2 * below < rows;) {
    below += rows_by_exponent_[++exponent];
  }
  const auto median = std::bit_cast<float>(exponent << 23);
  return std::clamp(kTypicalHeadroom * median, kLeastHeadroom * largest_, kMostHeadroom * largest_);
}

std::vector<float> InputStatistics::download(size_t span, int64_t expert) const {
  const int64_t size = moments_[span].cols();
  return backend_.download<float>(moments_[span].row_range(expert * size, size));
}

void InputStatistics::pool() {
  const auto tokens = static_cast<float>(std::reduce(tokens_.begin(), tokens_.end()));
  for (size_t span = 0; span < moments_.size(); ++span) {
    std::vector<float>& mean = pooled_.emplace_back(moments_[span].cols() * moments_[span].cols());
    for (int64_t expert = 0; expert < std::ssize(tokens_); ++expert) {
      std::ranges::transform(mean, download(span, expert), mean.begin(),
                             [&](float sum, float own) { return sum + own / tokens; });
    }
  }
}

std::vector<SpanFactor> InputStatistics::factors(int64_t expert, const FeedbackRounder& rounder,
                                                 ThreadPool& threads) {
  if (shared_input_ && pooled_.empty()) {
    pool();
  }
  std::vector<std::vector<float>> sums;
  sums.reserve(moments_.size());
  for (size_t span = 0; span < moments_.size(); ++span) {
    sums.push_back(download(span, expert));
  }
  const auto all_tokens = static_cast<float>(std::reduce(tokens_.begin(), tokens_.end()));
  std::vector<SpanFactor> spans(moments_.size());
  threads.for_each(std::ssize(spans), 1, [&](int64_t span, int64_t /*end*/) {
    std::vector<float>& moments = sums[span];
    const int64_t size = moments_[span].cols();
    float borrowed = 0;
    if (shared_input_) {
      borrowed = std::min(kPooledTokens * static_cast<float>(size), all_tokens);
      std::ranges::transform(moments, pooled_[span], moments.begin(),
                             [&](float own, float mean) { return own + borrowed * mean; });
    }
    shrink(moments, size, static_cast<float>(tokens_[expert]) + borrowed);
    spans[span] = rounder.factor(moments, size);
  });
  return spans;
}

}  // namespace nybble
