#include "models/feed_forward.h"

#include "nn/observer.h"
#include "ops/elementwise.h"
#include "ops/routing.h"

namespace nybble {
namespace {

constexpr const char* kDense = "mlp.";
constexpr const char* kRouted = "mlp.experts.*.";
constexpr const char* kShared = "mlp.shared_experts.";
constexpr const char* kRouter = "mlp.gate";
constexpr const char* kRouterBias = "mlp.gate.e_score_correction_bias";

/// With an `order`, each expert's MLP on its tokens: a row for each choice.
Var mlp(const Layer& layer, const std::string& prefix, const Var& x,
        const ExpertOrder& order = {}) {
  const auto linear = [&](const char* name) { return layer.modules.linear(prefix + name); };
  const Var hidden = apply_gated(layer.ctx, x, linear("gate_proj"), linear("up_proj"),
                                 {order.offsets, order.tokens, order.rows});
  return linear("down_proj")(layer.ctx, hidden, {order.offsets});
}

Var mixture(const Layer& layer, const Var& x, const Var& residual) {
  const Context& ctx = layer.ctx;
  const MixtureConfig& config = layer.config.mixture;
  const bool shares = config.shared_width > 0;
  const auto shared_linear = [&](const char* name) {
    return shares ? layer.modules.linear(std::string(kShared) + name) : Linear();
  };

  // The router is too small to fill a device, so it goes with the shared expert's first half. The
  // second half's weights can then be fetched while the routes are chosen.
  const auto [gate, up, logits] = apply_each(ctx, x,
                                             {shared_linear("gate_proj"), shared_linear("up_proj"),
                                              layer.modules.linear(kRouter).in_f32()});
  const Routing routing =
      route(ctx, logits, layer.modules.optional_vector(kRouterBias), config.rule);
  const Var shared = shares ? shared_linear("down_proj")(ctx, swiglu(ctx, gate, up)) : Var();
  const Var routed = mlp(layer, kRouted, x, routing.order);
  if (ctx.observer != nullptr) {
    ctx.observer->experts(ctx, layer.index, routing, routed.value);
  }
  return combine(ctx, routed, routing, shared, residual);
}

}  // namespace

void add_feed_forward_tensors(const ModelConfig& config, size_t layer, BlockSpec& block) {
  const int64_t hidden = config.hidden;
  const auto add_mlp = [&](const std::string& prefix, Role role, int64_t width, int64_t count) {
    const bool biased = config.mlp_bias && role == Role::dense_mlp;
    block.add_linear({prefix + "gate_proj", role, {width, hidden}, count}, biased);
    block.add_linear({prefix + "up_proj", role, {width, hidden}, count}, biased);
    block.add_linear({prefix + "down_proj", role, {hidden, width}, count}, biased);
  };

  const MixtureConfig& mixture = config.mixture;
  if (!mixture.layers[layer]) {
    add_mlp(kDense, Role::dense_mlp, config.dense_width, 1);
    return;
  }
  block.tensors.push_back({kRouter, Role::router, {mixture.experts, hidden}});
  if (mixture.selection_bias) {
    block.tensors.push_back({kRouterBias, Role::bias, {1, mixture.experts}});
  }
  add_mlp(kRouted, Role::routed_expert, mixture.width, mixture.experts);
  if (mixture.shared_width > 0) {
    add_mlp(kShared, Role::shared_expert, mixture.shared_width, 1);
  }
}

Var feed_forward(const Layer& layer, const Var& x, const Var& residual) {
  return layer.config.mixture.layers[layer.index] ? mixture(layer, x, residual)
                                                  : add(layer.ctx, residual, mlp(layer, kDense, x));
}

}  // namespace nybble
