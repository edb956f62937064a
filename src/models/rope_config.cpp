// Frequencies are computed in f32, rounding where transformers does: a position in the hundreds
// of thousands turns their last bit into a visible angle.
#include "models/rope_config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace nybble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Settings rope_settings(const Settings& config) {
  return config.object(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

std::string type_key(const Settings& rope) {
  return rope.has("rope_type") ? "rope_type" : "type";
}

double original_context(const Settings& config, int64_t fallback) {
  const char* const key = "original_max_position_embeddings";
  return static_cast<double>(config.integer(key, rope_settings(config).integer(key, fallback)));
}

/// The positions that each pair takes to turn by one radian.
std::vector<float> timescales(double theta, int64_t dim) {
  std::vector<float> scales;
  for (int64_t i = 0; i < dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(dim);
    scales.push_back(static_cast<float>(std::pow(double{static_cast<float>(theta)}, exponent)));
  }
  return scales;
}

double yarn_gain(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

/// Slows the waves that are long beside the original context, and blends those in between.
void scale_llama3(const Settings& rope, double context, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor", 0));
  const double low = rope.positive("low_freq_factor", 0);
  const double high = rope.positive("high_freq_factor", 0);
  rope.check(high > low, "high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTurn);
    if (wavelength > static_cast<float>(context / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(context / high)) {
      const float turns = 1 / wavelength * static_cast<float>(context);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

struct YarnBasis {
  double theta = 0;
  int64_t dim = 0;
  double context = 0;  ///< before scaling
  double factor = 0;
};

std::vector<float> yarn_frequencies(const Settings& rope, const YarnBasis& basis) {
  const auto dim = static_cast<double>(basis.dim);
  const auto pair_that_turns = [&](const char* key, double usual) {
    const double turns = rope.is_set(key) ? rope.positive(key, usual) : usual;
    return dim * std::log(basis.context / (turns * kTurn)) / (2 * std::log(basis.theta));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dim - 1);
  const auto span = static_cast<float>(first == last ? 0.001 : last - first);

  std::vector<float> frequencies;
  for (const float timescale : timescales(basis.theta, basis.dim)) {
    const auto pair = static_cast<float>(frequencies.size());
    const float kept = 1 - std::clamp((pair - static_cast<float>(first)) / span, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(basis.factor) * timescale);
    frequencies.push_back(slowed * (1 - kept) + 1 / timescale * kept);
  }
  return frequencies;
}

double yarn_magnitude(const Settings& rope, double factor) {
  const double usual = rope.is_set("mscale") && rope.is_set("mscale_all_dim")
                           ? yarn_gain(factor, rope.number("mscale", 0)) /
                                 yarn_gain(factor, rope.number("mscale_all_dim", 0))
                           : yarn_gain(factor, 1);
  return rope.positive("attention_factor", usual);
}

}  // namespace

RopeConfig read_rope_config(const Settings& config, int64_t dim, int64_t max_positions) {
  const Settings rope = rope_settings(config);
  for (const Settings* settings : {&config, &rope}) {
    settings->check(settings->number("partial_rotary_factor", 1) == 1, "partial_rotary_factor",
                    "only whole rotations are supported");
  }
  for (const std::string& layer_type : config.texts("layer_types")) {
    rope.check(!rope.has(layer_type), layer_type, "rotations by layer type are not supported");
  }
  const double theta = rope.positive("rope_theta", config.positive("rope_theta", 10000));
  const double context = original_context(config, max_positions);

  RopeConfig result;
  for (const float timescale : timescales(theta, dim)) {
    result.frequencies.push_back(1 / timescale);
  }
  const std::string type = rope.text(type_key(rope), "default");
  if (type == "linear") {
    for (float& frequency : result.frequencies) {
      frequency /= static_cast<float>(rope.positive("factor", 0));
    }
  } else if (type == "llama3") {
    scale_llama3(rope, context, result.frequencies);
  } else if (type == "yarn") {
    const double factor = rope.positive("factor", static_cast<double>(max_positions) / context);
    result.frequencies = yarn_frequencies(rope, {theta, dim, context, factor});
    result.magnitude = static_cast<float>(yarn_magnitude(rope, factor));
  } else {
    rope.check(type == "default", type_key(rope), "nybble has default, linear, llama3 and yarn");
  }
  return result;
}

int64_t extended_positions(const Settings& config, int64_t max_positions) {
  const Settings rope = rope_settings(config);
  if (rope.text(type_key(rope), "default") != "yarn") {
    return max_positions;
  }
  const double extended = original_context(config, 0) * rope.positive("factor", 1);
  const double most = std::numeric_limits<int32_t>::max();
  return std::max(max_positions, static_cast<int64_t>(std::min(extended, most)));
}

double latent_softmax_gain(const Settings& config) {
  const Settings rope = rope_settings(config);
  if (rope.text(type_key(rope), "default") == "default" || !rope.is_set("mscale_all_dim")) {
    return 1;
  }
  const double gain = yarn_gain(rope.positive("factor", 0), rope.number("mscale_all_dim", 0));
  return gain * gain;
}

}  // namespace nybble
