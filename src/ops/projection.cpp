#include "ops/projection.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "ops/elementwise.h"

namespace nybble {
namespace {

/// One projector's part in a call, as the gradient rule needs it.
struct Branch {
  Projector projector;
  Tensor low;  ///< scale * x Aᵀ
  Tensor dw;   ///< these three are present if their matrix is being trained
  Tensor da;
  Tensor db;
  Gradient dy;
  std::vector<Term> adapter_terms;  ///< in the forward pass

  bool needs_input() const { return dw || da; }
  bool trains() const { return dw || da || db; }
};

class Call {
 public:
  /// Checks shapes, and takes the input through the adapters' first factors.
  Call(const Context& ctx, const Var& x, std::span<const Projector> projectors, Grouping grouping)
      : x_(x), shape_(x.value.shape()), grouping_(std::move(grouping)) {
    Projections lows{.expert_offsets = grouping_.offsets};
    std::vector<std::tuple<Tensor, Tensor, int32_t>> owned_lows;
    for (const Projector& projector : projectors) {
      check(*projector.matrix.weight);
      Branch branch{.projector = projector, .dw = ctx.gradient_of(projector.matrix.source)};
      const auto add_low = [&](const Lora& lora) {
        Tensor low = ctx.empty({rows(), lora.a.weight->shape().rows});
        lows.sums.push_back({{input_term(lora.a, lora.scale * projector.scale)}, low});
        branch.adapter_terms.push_back({low, lora.b.weight.get()});
        return low;
      };
      if (const Lora* lora = projector.lora) {
        branch.low = add_low(*lora);
        branch.da = ctx.gradient_of(lora->a.source);
        branch.db = ctx.gradient_of(lora->b.source);
      }
      projector.mix.for_each([&](const Lora& lora, int32_t owner) {
        require(ctx.tape == nullptr, "gradients do not flow through a batch of several adapters");
        require(projector.mix.owners.size() == shape_.rows,
                "project: ", projector.mix.owners.size(), " owners for ", shape_.rows, " rows");
        owned_lows.emplace_back(add_low(lora), projector.mix.owners, owner);
      });
      branches_.push_back(std::move(branch));
    }
    if (!lows.sums.empty()) {
      ctx.backend->project(lows);
    }
    // Every adapter is a term of every row's sum, and adds exact zeros to the others' rows.
    for (const auto& [low, owners, owner] : owned_lows) {
      ctx.backend->keep_rows(owners, grouping_.tokens, owner, low);
    }
  }

  Shape output_shape(size_t index) const {
    return {rows(), branches_[index].projector.matrix.weight->shape().rows};
  }

  bool tracked(const Context& ctx) const {
    return ctx.tape != nullptr && (x_.gradient || std::ranges::any_of(branches_, &Branch::trains));
  }

  /// Makes the outputs if they are `stored`, and `gated` if it is present. Ends the call.
  std::vector<Var> finish(const Context& ctx, bool stored, const Tensor& gated) {
    Projections projections{.expert_offsets = grouping_.offsets, .gated = gated};
    std::vector<Var> outputs;
    for (Branch& branch : branches_) {
      const Projector& projector = branch.projector;
      if (projector.matrix.supply) {
        projector.matrix.supply(grouping_.offsets);
      }
      Sum sum{.terms = {base_term(ctx, projector)}};
      sum.terms.insert(sum.terms.end(), branch.adapter_terms.begin(), branch.adapter_terms.end());
      if (stored) {
        sum.y = ctx.backend->empty(projector.f32 ? DType::f32 : ctx.activations,
                                   output_shape(outputs.size()));
      }
      outputs.push_back(tracked(ctx) ? Var::tracked(sum.y) : Var{sum.y});
      branch.dy = outputs.back().gradient;
      projections.sums.push_back(std::move(sum));
    }
    ctx.backend->project(projections);

    if (tracked(ctx)) {
      if (std::ranges::none_of(branches_, &Branch::needs_input)) {
        x_.value = {};
      }
      ctx.tape->record([ctx, call = std::move(*this)] { call.backward(ctx); });
    }
    return outputs;
  }

 private:
  int64_t rows() const { return grouping_.tokens ? grouping_.tokens.size() : shape_.rows; }

  Term input_term(const Matrix& matrix, float scale) const {
    return {x_.value, matrix.weight.get(), scale, grouping_.tokens};
  }

  Term base_term(const Context& ctx, const Projector& projector) const {
    const Matrix& matrix = projector.matrix;
    if (matrix.input_scale <= 0) {
      return input_term(matrix, projector.scale);
    }
    require(ctx.tape == nullptr, "gradients do not flow through NVFP4 activations");
    Term term = input_term(matrix, matrix.input_scale * projector.scale);
    term.x = ctx.empty(shape_);
    ctx.backend->round_activations(x_.value, matrix.input_scale, term.x, matrix.saturation);
    return term;
  }

  void check(const Weight& weight) const {
    require(shape_.cols == weight.shape().cols, "project: a weight of ", weight.shape(),
            " does not take rows of ", shape_.cols);
    const int64_t groups = grouping_.offsets ? grouping_.offsets.size() - 1 : 1;
    require(groups == weight.matrices(), "project: ", groups, " groups of rows for ",
            weight.matrices(), " matrices");
  }

  /// The input, with a row for each row of the outputs; absent if no gradient needs it.
  Tensor dispatched_input(const Context& ctx) const {
    if (!x_.value || !grouping_.tokens) {
      return x_.value;
    }
    Tensor gathered = ctx.empty({rows(), shape_.cols});
    ctx.backend->gather_rows(x_.value, grouping_.tokens, gathered);
    return gathered;
  }

  void backward(const Context& ctx) const {
    std::vector<Term> terms;
    std::vector<Term> adapter_terms;
    Tensor input = dispatched_input(ctx);
    const auto add_weight_gradient = [&](const Tensor& x, const Tensor& dy, const Tensor& dw,
                                         float scale = 1) {
      if (dw) {
        // A factor that all experts share takes all of their rows.
        const Tensor offsets = dw.rows() == dy.cols() ? Tensor() : grouping_.offsets;
        ctx.backend->matmul_weight_gradient(x, dy, {.scale = scale, .expert_offsets = offsets}, dw);
      }
    };
    for (const Branch& branch : branches_) {
      const Tensor sum = branch.dy.take();
      if (!sum) {
        continue;
      }
      const Tensor dy = as_activation(ctx, sum);
      const float scale = branch.projector.scale;
      add_weight_gradient(input, dy, branch.dw, scale);
      terms.push_back({dy, branch.projector.matrix.weight.get(), scale});
      if (const Lora* lora = branch.projector.lora) {
        const Tensor dlow = ctx.backend->empty_like(branch.low);
        ctx.backend->matmul(
            dy, *lora->b.weight,
            {.transposed = true, .scale = lora->scale * scale, .expert_offsets = grouping_.offsets},
            dlow);
        add_weight_gradient(branch.low, dy, branch.db);
        add_weight_gradient(input, dlow, branch.da);
        adapter_terms.push_back({dlow, lora->a.weight.get()});
      }
    }
    input = {};
    if (x_.gradient && !terms.empty()) {
      terms.insert(terms.end(), adapter_terms.begin(), adapter_terms.end());
      add_input_gradient(ctx, std::move(terms));
    }
  }

  /// The input gradient is the same products on the same bytes, contracted the other way.
  void add_input_gradient(const Context& ctx, std::vector<Term> terms) const {
    const Tensor sum = grouping_.tokens ? Tensor() : x_.gradient.writable_sum();
    Tensor dx = sum ? sum.with_cols(shape_.cols) : ctx.empty({rows(), shape_.cols});
    ctx.backend->project({.sums = {{std::move(terms), dx}},
                          .transposed = true,
                          .accumulate = static_cast<bool>(sum),
                          .expert_offsets = grouping_.offsets});
    if (grouping_.tokens) {
      const Tensor by_choice = std::exchange(dx, ctx.empty(shape_));
      ctx.backend->combine(by_choice, grouping_.rows, {}, dx);
    }
    if (!sum) {
      x_.gradient.add(*ctx.backend, dx);
    }
  }

  Var x_;
  Shape shape_;
  Grouping grouping_;
  std::vector<Branch> branches_;
};

}  // namespace

std::vector<Var> project(const Context& ctx, const Var& x, std::span<const Projector> projectors,
                         const Grouping& grouping) {
  return Call(ctx, x, projectors, grouping).finish(ctx, true, {});
}

Var project_gated(const Context& ctx, const Var& x, const Projector& gate, const Projector& up,
                  const Grouping& grouping) {
  const Projector both[] = {gate, up};
  Call call(ctx, x, both, grouping);
  require(call.output_shape(0) == call.output_shape(1), "project: a gate of ", call.output_shape(0),
          " for values of ", call.output_shape(1));
  const Tensor y = ctx.empty(call.output_shape(0));
  const std::vector<Var> halves = call.finish(ctx, call.tracked(ctx), y);
  return swiglu_result(ctx, halves[0], halves[1], y);
}

}  // namespace nybble
