#include "models/decoder_layer.h"

#include <utility>

#include "models/family.h"
#include "models/feed_forward.h"
#include "ops/norm.h"
#include "ops/rearrange.h"

namespace nybble {

Var decoder_layer(const Layer& layer, const Var& input, Tensor& selection) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const Tensor& attention_gain = layer.modules.vector("input_layernorm.weight");
  const Tensor& mlp_gain = layer.modules.vector("post_attention_layernorm.weight");
  // After the last attention, only the rows whose final states are wanted matter.
  const bool last = std::cmp_equal(layer.index + 1, config.layers);
  const Tensor outputs = last ? layer.batch.outputs : Tensor();
  Layer rest = layer;
  if (outputs) {
    rest.rows = {layer.shard.tensor, outputs.size()};
    rest.modules = layer.modules.of_rows(*ctx.backend, outputs);
  }
  const auto wanted = [&](const Var& x) {
    return outputs ? rest.rows.own(ctx, take_rows(ctx, layer.rows.all(ctx, x), outputs)) : x;
  };

  const Var attended = family_of(config).attend(
      layer, rms_norm(ctx, input, attention_gain, config.norm_epsilon), selection);
  const auto [hidden, normed] =
      add_rms_norm(ctx, wanted(input), wanted(attended), mlp_gain, config.norm_epsilon);
  const Var output = feed_forward(rest, normed, hidden);
  return last ? rest.rows.all(ctx, output) : output;
}

}  // namespace nybble
