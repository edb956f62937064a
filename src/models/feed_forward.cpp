#include "models/feed_forward.h"

#include "format/granite_names.h"
#include "nn/dispatch.h"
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

/// An MLP's first half. With an `order`, each expert's on its tokens: a row for each choice.
Var activate(const Context& ctx, const Modules& modules, const std::string& prefix, const Var& x,
             const ExpertOrder& order = {}) {
  return apply_gated(ctx, x, modules.linear(prefix + "gate_proj"),
                     modules.linear(prefix + "up_proj"), {order.offsets, order.tokens, order.rows});
}

Var experts(const Context& ctx, const Modules& modules, const std::string& prefix, const Var& x,
            const ExpertOrder& order) {
  return modules.run_experts(ctx, x, order, [&](const ExpertOrder& some) {
    const Var hidden = activate(ctx, modules, prefix, x, some);
    const Modules by_row = modules.of_rows(*ctx.backend, some.tokens);
    return by_row.linear(prefix + "down_proj")(ctx, hidden, {some.offsets});
  });
}

/// An MLP that is too narrow to cut is whole on every rank.
Layer for_mlp(const Layer& layer, const std::string& prefix, int64_t width) {
  const bool whole = layer.modules.matrix(prefix + "up_proj").weight->shape().rows == width;
  return whole ? layer.on_own_rows() : layer;
}

Var dense(const Layer& layer, const Var& x) {
  const Context& ctx = layer.ctx;
  const Layer mlp = for_mlp(layer, kDense, layer.config.dense_width);
  const Var hidden = activate(ctx, mlp.modules, kDense, mlp.rows.all(ctx, x));
  return mlp.summed(mlp.modules.linear(std::string(kDense) + "down_proj"), hidden);
}

Routing route(const Layer& layer, const Var& logits) {
  return route(layer.ctx, logits, layer.modules.optional_vector(kRouterBias),
               layer.config.mixture.rule);
}

void observe(const Layer& layer, const Routing& routing, const Var& routed) {
  if (layer.ctx.observer != nullptr) {
    layer.ctx.observer->experts(layer.ctx, layer.index, routing, routed.value);
  }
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
  const Routing routing = route(layer, logits);
  const Var shared = shares ? shared_linear("down_proj")(ctx, swiglu(ctx, gate, up)) : Var();
  const Var routed = experts(ctx, layer.modules, names.routed, x, routing.order);
  observe(layer, routing, routed);
  return combine(ctx, routed, routing, shared, residual);
}

/// The same with experts on other ranks. The shared expert's first half runs while tokens travel to
/// them, and its second half while the results return.
Var spread_mixture(const Layer& layer, const Var& x, const Var& residual) {
  const Context& ctx = layer.ctx;
  const MixtureConfig& config = layer.config.mixture;
  const MixtureNames names = names_of(config);
  const bool shares = config.shared_width > 0;
  const Layer own = layer.on_own_rows();
  const Layer mlp = shares ? for_mlp(layer, kShared, config.shared_width) : own;

  const Routing routing = route(layer, own.modules.linear(names.router).to_f32(ctx, x));
  Var shared = shares ? mlp.rows.all(ctx, x) : Var();
  const Dispatch dispatch(*ctx.backend, layer.shard, routing.order);
  const Modules hosts =
      layer.modules.with_owners(dispatch.send_labels(*ctx.backend, own.modules.owners()));

  const PendingVar arriving = dispatch.send(ctx, x);
  if (shares) {
    shared = activate(ctx, mlp.modules, kShared, shared);
  }
  const PendingVar returning =
      dispatch.send_back(ctx, experts(ctx, hosts, names.routed, arriving(), dispatch.arrivals()));
  if (shares) {
    shared = mlp.modules.linear(std::string(kShared) + "down_proj")(ctx, shared);
  }
  const Var routed = returning();
  observe(layer, routing, routed);
  return combine(ctx, routed, routing, shares ? mlp.rows.sum(ctx, shared) : Var(), residual);
}

}  // namespace

void add_feed_forward_tensors(const ModelConfig& config, size_t layer, BlockSpec& block) {
  const int64_t hidden = config.hidden;
  const MixtureConfig& mixture = config.mixture;
  const MixtureNames names = names_of(mixture);
  const auto add_mlp = [&](const std::string& prefix, Role role, int64_t width) {
    const bool routed = role == Role::routed_expert;
    const auto add = [&](const char* name, Shape shape, const char* stored_in, Cut cut) {
      block.add_linear(
          {prefix + name, role, shape, routed ? mixture.experts : 1, routed ? stored_in : "", cut},
          config.mlp_bias && role == Role::dense_mlp);
    };
    add("gate_proj", {width, hidden}, names.stored_gate_and_up, Cut::rows());
    add("up_proj", {width, hidden}, names.stored_gate_and_up, Cut::rows());
    add("down_proj", {hidden, width}, names.stored_down, Cut::cols());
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
  if (!layer.config.mixture.layers[layer.index]) {
    return add(layer.ctx, residual, dense(layer, x));
  }
  const bool holds_all = layer.shard.tensor.size() == 1 && layer.shard.experts.size() == 1;
  return holds_all ? mixture(layer, x, residual) : spread_mixture(layer, x, residual);
}

}  // namespace nybble
