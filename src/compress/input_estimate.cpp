#include "compress/input_estimate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "format/codecs.h"

namespace nybble {
namespace {

constexpr float kUsualRange = kE2m1Max * kE4m3Max;

/// Activations are rounded to 16 bits on their way, which may lift them past the exact bound.
constexpr float kRoundingAllowance = 1.01F;

/// The gain of the norm whose output the layer reads, or nothing if it reads another.
std::string norm_before(const std::string& module) {
  static const std::map<std::string, std::string> norms = {
      {"q_proj", "input_layernorm"},
      {"k_proj", "input_layernorm"},
      {"v_proj", "input_layernorm"},
      {"q_a_proj", "input_layernorm"},
      {"kv_a_proj_with_mqa", "input_layernorm"},
      {"wk", "input_layernorm"},
      {"weights_proj", "input_layernorm"},
      {"q_b_proj", "self_attn.q_a_layernorm"},
      {"wq_b", "self_attn.q_a_layernorm"},
      {"kv_b_proj", "self_attn.kv_a_layernorm"},
      {"gate_proj", "post_attention_layernorm"},
      {"up_proj", "post_attention_layernorm"}};
  if (module == "lm_head") {
    return "model.norm.weight";
  }
  const std::string layers = "model.layers.";
  const auto found = norms.find(module.substr(module.rfind('.') + 1));
  if (found == norms.end() || !module.starts_with(layers)) {
    return "";
  }
  return module.substr(0, module.find('.', layers.size()) + 1) + found->second + ".weight";
}

}  // namespace

float estimate_largest_input(const Checkpoint& checkpoint, const std::string& module) {
  const StoredTensor* norm = checkpoint.find(norm_before(module));
  if (norm == nullptr) {
    return kUsualRange;
  }
  float gain = 0;
  for (const float value : norm->floats()) {
    gain = std::max(gain, std::abs(value));
  }
  norm->release();
  const float bound = kRoundingAllowance * std::sqrt(static_cast<float>(norm->size())) * gain;
  const float range = kUsualRange * std::exp2(std::ceil(std::log2(bound / kUsualRange)));
  return std::isnormal(range) ? range : kUsualRange;
}

}  // namespace nybble
