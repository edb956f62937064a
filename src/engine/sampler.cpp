#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/random.h"

namespace nybble {
namespace {

constexpr int64_t kMaskBits = 32;

const SamplingOptions& options_of(const Draw& draw) {
  static const SamplingOptions kGreedy{.temperature = 0};
  return draw.options != nullptr ? *draw.options : kGreedy;
}

bool any_bit(std::span<const int32_t> mask) {
  return std::ranges::any_of(mask, [](int32_t word) { return word != 0; });
}

bool bans(const Draw& draw) {
  if (draw.banned.empty() || draw.mask.empty()) {
    return !draw.banned.empty();
  }
  std::vector<int32_t> others(draw.mask.begin(), draw.mask.end());
  for (const Token token : draw.banned) {
    others[token / kMaskBits] &= static_cast<int32_t>(~(1U << (token % kMaskBits)));
  }
  return any_bit(others);
}

/// What is done to the logits before the draws, as the kernels take it.
class Adjustments {
 public:
  void add(const Draw& draw) {
    const SamplingOptions& options = options_of(draw);
    std::map<Token, float> addends = options.logit_bias;
    if (bans(draw)) {
      for (const Token token : draw.banned) {
        addends[token] = -INFINITY;
      }
    }
    if (options.penalizes()) {
      add_penalties(draw, addends);
    }
    for (const auto& [token, addend] : addends) {
      add_addend(token, addend);
    }
    if (!draw.mask.empty()) {
      masked_.push_back(row_);
      masks_.insert(masks_.end(), draw.mask.begin(), draw.mask.end());
    }
    penalties_.push_back(options.repetition_penalty);
    ++row_;
  }

  Tensor applied_to(Backend& backend, const Tensor& logits) const {
    if (repeated_.empty() && shifted_.empty() && masked_.empty()) {
      return logits;
    }
    Tensor copy = backend.empty_like(logits);
    backend.convert(logits, copy);
    if (!repeated_.empty()) {
      backend.penalize(backend.upload(repeated_).with_cols(2), backend.upload(penalties_), copy);
    }
    if (!shifted_.empty()) {
      backend.adjust_logits(backend.upload(shifted_).with_cols(2), backend.upload(addends_), copy);
    }
    if (!masked_.empty()) {
      const Tensor masks = backend.upload(masks_).with_cols(ceil_div(logits.cols(), kMaskBits));
      backend.mask_logits(backend.upload(masked_), masks, copy);
    }
    return copy;
  }

 private:
  /// A token gets one entry, so those that `addends` has take their penalty there.
  void add_penalties(const Draw& draw, std::map<Token, float>& addends) {
    const SamplingOptions& options = *draw.options;
    const auto penalize = [&](Token token, int64_t earlier) {
      if (options.repetition_penalty != 1) {
        repeated_.insert(repeated_.end(), {row_, token});
      }
      const int64_t count = earlier + std::ranges::count(draw.drafts, token);
      const float penalty =
          options.frequency_penalty * static_cast<float>(count) + options.presence_penalty;
      if (count == 0 || penalty == 0) {
        return;
      }
      if (const auto other = addends.find(token); other != addends.end()) {
        other->second -= penalty;
      } else {
        add_addend(token, -penalty);
      }
    };
    for (const auto& [token, count] : *draw.counts) {
      penalize(token, count);
    }
    for (auto draft = draw.drafts.begin(); draft != draw.drafts.end(); ++draft) {
      if (!draw.counts->contains(*draft) && std::ranges::find(draw.drafts, *draft) == draft) {
        penalize(*draft, 0);
      }
    }
  }

  void add_addend(Token token, float addend) {
    shifted_.insert(shifted_.end(), {row_, token});
    addends_.push_back(addend);
  }

  int32_t row_ = 0;
  std::vector<int32_t> repeated_;  ///< (row, token)
  std::vector<float> penalties_;   ///< by row
  std::vector<int32_t> shifted_;   ///< (row, token)
  std::vector<float> addends_;
  std::vector<int32_t> masked_;  ///< rows
  std::vector<int32_t> masks_;
};

}  // namespace

std::vector<int32_t> whole_mask(std::span<const int32_t> mask, int64_t vocabulary) {
  std::vector<int32_t> words(mask.begin(), mask.end());
  words.resize(ceil_div(vocabulary, kMaskBits));
  if (const int64_t last_bits = vocabulary % kMaskBits; last_bits > 0) {
    words.back() &= static_cast<int32_t>((1U << last_bits) - 1);
  }
  require(any_bit(words), "the mask allows none of the model's tokens");
  return words;
}

void add_sampling(Parcel& parcel, Sampling& sampling, std::span<const Draw> draws) {
  const auto each = [&](Tensor& row, auto figure) {
    std::vector<decltype(figure(draws.front()))> values(draws.size());
    std::ranges::transform(draws, values.begin(), figure);
    parcel.add(row, values);
  };
  each(sampling.temperatures, [](const Draw& draw) { return options_of(draw).temperature; });
  each(sampling.top_k, [](const Draw& draw) {
    return static_cast<int32_t>(std::min<int64_t>(options_of(draw).top_k, INT32_MAX));
  });
  each(sampling.top_p, [](const Draw& draw) { return options_of(draw).top_p; });
  each(sampling.min_p, [](const Draw& draw) { return options_of(draw).min_p; });
  each(sampling.uniforms,
       [](const Draw& draw) { return random_uniform(options_of(draw).seed, draw.position); });
}

void draw_tokens(Backend& backend, const Tensor& logits, std::span<const Draw> draws,
                 const Tensor& tokens) {
  Sampling sampling;
  Parcel parcel;
  add_sampling(parcel, sampling, draws);
  parcel.send(backend);
  Adjustments adjustments;
  for (const Draw& draw : draws) {
    adjustments.add(draw);
  }
  backend.sample(adjustments.applied_to(backend, logits), sampling, tokens);
}

}  // namespace nybble
