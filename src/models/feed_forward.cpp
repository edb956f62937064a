#include "models/feed_forward.h"

#include "format/granite_names.h"
#include "nn/observer.h"
#include "ops/elementwise.h"
#include "ops/routing.h"

namespace nybble {
namespace {

constexpr const char* kDense = "mlp.";
constexpr const char* kShared = "mlp.shared_experts.";
constexpr const char* kRouterBias = "mlp.gate.e_score_correction_bias";

/// Where a mixture's modules are, and the tensors that hold them if they have none of their own.
struct MixtureNames {
  const char* router;
  const char* routed;
  const char* stored_router = "";
  const char* stored_gate_and_up = "";
  const char* stored_down = "";
};

MixtureNames names_of(const MixtureConfig& mixture) {
  if (mixture.granite_layout) {
    return {"block_sparse_moe.router", "block_sparse_moe.experts.*.", kGraniteRouter,
            kGraniteGateAndUp, kGraniteDown};
  }
  return {"mlp.gate", "mlp.experts.*."};
}

/// With an `order`, each expert's MLP on its tokens: a row for each choice.
Var mlp(const Layer& layer, const std::string& prefix, const Var& x,
        const ExpertOrder& order = {}) {
  const auto linear = [&](const char* name) { return layer.modules.linear(prefix + name); };
  const Var hidden = apply_gated(layer.ctx, x, linear("gate_proj"), linear("up_proj"),
                                 {order.offsets, order.tokens, order.rows});
  const Modules by_row = layer.modules.of_rows(*layer.ctx.backend, order.tokens);
  return by_row.linear(prefix + "down_proj")(layer.ctx, hidden, {order.offsets});
}

Var mixture(const Layer& layer, const Var& x, const Var& residual) {
  const Context& ctx = layer.ctx;
  const MixtureConfig& config = layer.config.mixture;
  const MixtureNames names = names_of(config);
  const bool shares = config.shared_width > 0;
  const auto shared_linear = [&](const char* name) {
    return shares ? layer.modules.linear(std::string(kShared) + name) : Linear();
  };

  // The router is too small to fill a device, so it goes with the shared expert's first half. The
  // second half's weights can then be fetched while the routes are chosen.
  const auto [gate, up, logits] = apply_each(ctx, x,
                                             {shared_linear("gate_proj"), shared_linear("up_proj"),
                                              layer.modules.linear(names.router).in_f32()});
  const Routing routing =
      route(ctx, logits, layer.modules.optional_vector(kRouterBias), config.rule);
  const Var shared = shares ? shared_linear("down_proj")(ctx, swiglu(ctx, gate, up)) : Var();
  const Var routed = mlp(layer, names.routed, x, routing.order);
  if (ctx.observer != nullptr) {
    ctx.observer->experts(ctx, layer.index, routing, routed.value);
  }
  return combine(ctx, routed, routing, shared, residual);
}

}  // namespace

void add_feed_forward_tensors(const ModelConfig& config, size_t layer, BlockSpec& block) {
  const int64_t hidden = config.hidden;
  const MixtureConfig& mixture = config.mixture;
  const MixtureNames names = names_of(mixture);
  const auto add_mlp = [&](const std::string& prefix, Role role, int64_t width) {
    const bool routed = role == Role::routed_expert;
    const auto add = [&](const char* name, Shape shape, const char* stored_in) {
      block.add_linear(
          {prefix + name, role, shape, routed ? mixture.experts : 1, routed ? stored_in : ""},
          config.mlp_bias && role == Role::dense_mlp);
    };
    add("gate_proj", {width, hidden}, names.stored_gate_and_up);
    add("up_proj", {width, hidden}, names.stored_gate_and_up);
    add("down_proj", {hidden, width}, names.stored_down);
  };

  if (!mixture.layers[layer]) {
    add_mlp(kDense, Role::dense_mlp, config.dense_width);
    return;
  }
  block.tensors.push_back(
      {names.router, Role::router, {mixture.experts, hidden}, 1, names.stored_router});
  if (mixture.selection_bias) {
    block.tensors.push_back({kRouterBias, Role::bias, {1, mixture.experts}});
  }
  add_mlp(names.routed, Role::routed_expert, mixture.width);
  if (mixture.shared_width > 0) {
    add_mlp(kShared, Role::shared_expert, mixture.shared_width);
  }
}

Var feed_forward(const Layer& layer, const Var& x, const Var& residual) {
  return layer.config.mixture.layers[layer.index] ? mixture(layer, x, residual)
                                                  : add(layer.ctx, residual, mlp(layer, kDense, x));
}

}  // namespace nybble
