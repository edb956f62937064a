#include "compress/input_estimate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compress/rounding.h"
#include "format/codecs.h"

namespace nybble {
namespace {

/// Activations are rounded to 16 bits on their way, which may lift them past the exact bound.
constexpr float kRoundingAllowance = 1.01F;

constexpr int64_t kRowsAtOnce = 64;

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

/// The most that each output of a layer can be, when it reads a norm with these gains.
std::vector<float> output_bounds(const Checkpoint& checkpoint, const std::string& module,
                                 const std::vector<float>& gains, ThreadPool& threads) {
  const StoredTensor* packed = checkpoint.find(module + ".weight_packed");
  const StoredTensor* weight = packed != nullptr ? packed : checkpoint.find(module + ".weight");
  if (weight == nullptr || weight->shape.size() != 2) {
    return {};
  }
  const HostMatrix matrix =
      checkpoint.matrix(module, {weight->shape[0], std::ssize(gains)}, &threads);
  std::vector<float> bounds(matrix.shape.rows);
  if (checkpoint.find(module + ".bias") != nullptr) {
    bounds = checkpoint.vector(module + ".bias", matrix.shape.rows);
  }
  threads.for_each(matrix.shape.rows, kRowsAtOnce, [&](int64_t begin, int64_t end) {
    std::vector<float> values(gains.size());
    for (int64_t row = begin; row < end; ++row) {
      decode_rows(matrix, row, 1, values.data());
      float squares = 0;
      for (size_t col = 0; col < gains.size(); ++col) {
        const float product = values[col] * gains[col];
        squares += product * product;
      }
      bounds[row] = std::abs(bounds[row]) + std::sqrt(squares * static_cast<float>(gains.size()));
    }
  });
  for (const StoredTensor* tensor : checkpoint.locate_matrix(module, matrix.shape).tensors()) {
    tensor->release();
  }
  return bounds;
}

/// Empty if the layer reads no norm.
std::vector<float> gains_before(const Checkpoint& checkpoint, const std::string& module) {
  const StoredTensor* norm = checkpoint.find(norm_before(module));
  return norm != nullptr ? checkpoint.vector(norm->name, norm->size()) : std::vector<float>();
}

/// SiLU shrinks magnitudes, so an MLP's activations are at most its gate times its up.
float activation_bound(const Checkpoint& checkpoint, const std::string& mlp, ThreadPool& threads) {
  const std::vector<float> gains = gains_before(checkpoint, mlp + ".gate_proj");
  if (gains.empty()) {
    return 0;
  }
  const std::vector<float> gates = output_bounds(checkpoint, mlp + ".gate_proj", gains, threads);
  const std::vector<float> ups = output_bounds(checkpoint, mlp + ".up_proj", gains, threads);
  float bound = 0;
  for (size_t row = 0; row < std::min(gates.size(), ups.size()); ++row) {
    bound = std::max(bound, gates[row] * ups[row]);
  }
  return bound;
}

/// Zero if none is known. Routed experts get none, which would take a second pass over most of a
/// model.
float input_bound(const Checkpoint& checkpoint, const std::string& module, ThreadPool& threads) {
  if (module.ends_with(".down_proj") && module.find(".experts.") == std::string::npos) {
    return activation_bound(checkpoint, module.substr(0, module.rfind('.')), threads);
  }
  const std::vector<float> gains = gains_before(checkpoint, module);
  float gain = 0;
  for (const float value : gains) {
    gain = std::max(gain, std::abs(value));
  }
  return std::sqrt(static_cast<float>(gains.size())) * gain;
}

}  // namespace

float estimate_largest_input(const Checkpoint& checkpoint, const std::string& module,
                             ThreadPool& threads) {
  const float bound = kRoundingAllowance * input_bound(checkpoint, module, threads);
  const float range = kNvfp4Range * std::exp2(std::ceil(std::log2(bound / kNvfp4Range)));
  return std::isnormal(range) ? range : kNvfp4Range;
}

}  // namespace nybble
