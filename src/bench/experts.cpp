// The routed experts of one layer, from the tokens' rows to a row for each choice, and back.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "bench/parts.h"
#include "core/random.h"
#include "ops/projection.h"

namespace nybble::bench {
namespace {

constexpr int kCheckedRows = 3;
constexpr int kCheckedColumns = 12;

/// Uniform random choices, sorted on the device.
struct Choices {
  std::vector<int32_t> experts;  ///< [tokens, top_k]
  ExpertOrder order;
  int64_t active = 0;  ///< experts with at least one token
};

Choices choose(Backend& backend, const MixtureConfig& mixture, int64_t tokens, Random& random) {
  const int64_t top_k = mixture.rule.top_k;
  Choices choices;
  std::vector<int32_t> deck(mixture.experts);
  std::iota(deck.begin(), deck.end(), 0);
  std::vector<bool> used(mixture.experts);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int slot = 0; slot < top_k; ++slot) {
      std::swap(deck[slot], deck[random.between(slot, static_cast<int>(deck.size()) - 1)]);
      choices.experts.push_back(deck[slot]);
      used[deck[slot]] = true;
    }
  }
  choices.active = std::count(used.begin(), used.end(), true);
  choices.order = {.offsets = backend.empty(DType::i32, {1, mixture.experts + 1}),
                   .tokens = backend.empty(DType::i32, {1, tokens * top_k}),
                   .rows = backend.empty(DType::i32, {tokens, top_k})};
  backend.sort_by_expert(backend.upload(choices.experts).with_cols(top_k), choices.order);
  return choices;
}

/// One projection of every expert, with its adapter: on the device, and element by element.
class Stack {
 public:
  Stack(const Rig& rig, const std::string& name, int64_t experts, Shape shape, int64_t rank)
      : data_(&rig.data),
        w_{rig.seed_for(name), experts, shape, true},
        a_{rig.seed_for(name + ".a"), experts, {rank, shape.cols}},
        b_{rig.seed_for(name + ".b"), experts, {shape.rows, rank}},
        matrix_{rig.data.load(w_)} {
    const auto factor = [&](const RandomWeight& weight) {
      const Tensor values = rig.data.stacked(weight);
      const Tensor held = rig.backend->arena().persistent(rig.activations, values.shape());
      rig.backend->convert(values, held);
      return Matrix{rig.backend->view_weight(held, experts)};
    };
    if (rank > 0) {
      lora_ = {factor(a_), factor(b_)};
    }
  }

  Projector projector(bool adapted) const { return {matrix_, adapted ? &lora_ : nullptr}; }
  const Weight* weight() const { return matrix_.weight.get(); }

  /// The work of `rows` rows on `active` experts.
  Cost cost(double rows, double active, bool adapted) const {
    const double factors = adapted ? a_.shape.size() + b_.shape.size() : 0;
    return {.bytes = active * (static_cast<double>(w_.bytes()) / w_.matrices + 2 * factors),
            .flops = 2 * rows * (w_.shape.size() + factors)};
  }

  /// Some elements of x (W + B A)ᵀ, or of x Wᵀ.
  std::vector<double> product(int64_t expert, const std::vector<float>& x,
                              const std::vector<int>& columns, bool adapted) const {
    std::vector<float> low;
    for (int64_t row = 0; adapted && row < a_.shape.rows; ++row) {
      low.push_back(static_cast<float>(dot(a_, expert, row, x)));
    }
    std::vector<double> results;
    results.reserve(columns.size());
    for (const int column : columns) {
      results.push_back(dot(w_, expert, column, x) + dot(b_, expert, column, low));
    }
    return results;
  }

  /// One element of dy W.
  double transposed_product(int64_t expert, const std::vector<float>& dy, int column) const {
    double sum = 0;
    for (int64_t row = 0; row < std::ssize(dy); ++row) {
      sum += dy[row] * data_->element(w_, expert, row, column);
    }
    return sum;
  }

 private:
  double dot(const RandomWeight& weight, int64_t expert, int64_t row,
             const std::vector<float>& x) const {
    double sum = 0;
    for (int64_t column = 0; column < std::ssize(x); ++column) {
      sum += x[column] * data_->element(weight, expert, row, column);
    }
    return sum;
  }

  const RandomData* data_;
  RandomWeight w_;
  RandomWeight a_;
  RandomWeight b_;
  Matrix matrix_;
  Lora lora_;
};

/// What the passes read. All but x have a row for each choice.
struct Inputs {
  Tensor x;
  Tensor gate;
  Tensor up;
  Tensor dy;
};

struct Outputs {
  Tensor hidden;
  Tensor y;
};

struct Gradients {
  Tensor hidden;
  Tensor gate;
  Tensor up;
  Tensor x;
};

/// One choice, and where its row is.
struct Sample {
  int64_t token = 0;
  int64_t expert = 0;
  int64_t row = 0;
  std::vector<int> narrow_columns;
  std::vector<int> wide_columns;
};

class Layer {
 public:
  Layer(const Rig& rig, const ModelConfig& config, int64_t rank)
      : rig_(rig),
        shape_{config.mixture.width, config.hidden},
        gate_(rig, "gate", config.mixture.experts, shape_, rank),
        up_(rig, "up", config.mixture.experts, shape_, rank),
        down_(rig, "down", config.mixture.experts, {shape_.cols, shape_.rows}, rank) {}

  Cost cost(double rows, double active, bool adapted) const {
    const Cost each = gate_.cost(rows, active, adapted);
    return {3 * each.bytes, 3 * each.flops};
  }

  Outputs forward(const Inputs& in, const ExpertOrder& order, bool adapted) const {
    const Context ctx = rig_.context();
    const Var hidden = project_gated(ctx, {in.x}, gate_.projector(adapted), up_.projector(adapted),
                                     {order.offsets, order.tokens, order.rows});
    const std::array down{down_.projector(adapted)};
    return {hidden.value, project(ctx, hidden, down, {order.offsets}).front().value};
  }

  Gradients backward(const Inputs& in, const ExpertOrder& order) const {
    Backend& backend = *rig_.backend;
    const Gradients d{.hidden = backend.empty_like(in.gate),
                      .gate = backend.empty_like(in.gate),
                      .up = backend.empty_like(in.gate),
                      .x = backend.empty_like(in.dy)};
    const auto transposed = [&](const Sum& sum) {
      backend.project({.sums = {sum}, .transposed = true, .expert_offsets = order.offsets});
    };
    transposed({{{in.dy, down_.weight()}}, d.hidden});
    backend.swiglu_gradient(in.gate, in.up, d.hidden, d.gate, d.up);
    transposed({{{d.gate, gate_.weight()}, {d.up, up_.weight()}}, d.x});
    return d;
  }

  /// Samples of the first and the last choice, and of some between.
  std::vector<Sample> samples(const Choices& choices, Random& random) const {
    const std::vector<int32_t> rows = rig_.backend->download<int32_t>(choices.order.rows);
    std::vector<Sample> chosen;
    for (int64_t index = 0; index < kCheckedRows; ++index) {
      const int64_t choice = index * (std::ssize(rows) - 1) / (kCheckedRows - 1);
      Sample sample{choice / choices.order.rows.cols(), choices.experts[choice], rows[choice]};
      for (int column = 0; column < kCheckedColumns; ++column) {
        sample.narrow_columns.push_back(random.between(0, static_cast<int>(shape_.rows) - 1));
        sample.wide_columns.push_back(random.between(0, static_cast<int>(shape_.cols) - 1));
      }
      chosen.push_back(sample);
    }
    return chosen;
  }

  double forward_error(const Inputs& in, const Outputs& out, const std::vector<Sample>& samples,
                       bool adapted) const {
    Deviation of_hidden;
    Deviation of_y;
    for (const Sample& at : samples) {
      const std::vector<float> x = rig_.read_row(in.x, at.token);
      const std::vector<float> hidden = rig_.read_row(out.hidden, at.row);
      const std::vector<float> y = rig_.read_row(out.y, at.row);
      const auto gate = gate_.product(at.expert, x, at.narrow_columns, adapted);
      const auto up = up_.product(at.expert, x, at.narrow_columns, adapted);
      const auto down = down_.product(at.expert, hidden, at.wide_columns, adapted);
      for (int i = 0; i < kCheckedColumns; ++i) {
        of_hidden.add(hidden[at.narrow_columns[i]], gate[i] / (1 + std::exp(-gate[i])) * up[i]);
        of_y.add(y[at.wide_columns[i]], down[i]);
      }
    }
    return worst({of_hidden, of_y});
  }

  double backward_error(const Inputs& in, const Gradients& d,
                        const std::vector<Sample>& samples) const {
    Deviation of_up;
    Deviation of_x;
    for (const Sample& at : samples) {
      const std::vector<float> dy = rig_.read_row(in.dy, at.row);
      const std::vector<float> gate = rig_.read_row(in.gate, at.row);
      const std::vector<float> dgate = rig_.read_row(d.gate, at.row);
      const std::vector<float> dup = rig_.read_row(d.up, at.row);
      const std::vector<float> dx = rig_.read_row(d.x, at.row);
      for (const int column : at.narrow_columns) {
        const double silu = gate[column] / (1 + std::exp(-gate[column]));
        of_up.add(dup[column], silu * down_.transposed_product(at.expert, dy, column));
      }
      for (const int column : at.wide_columns) {
        of_x.add(dx[column], gate_.transposed_product(at.expert, dgate, column) +
                                 up_.transposed_product(at.expert, dup, column));
      }
    }
    return worst({of_up, of_x});
  }

 private:
  const Rig& rig_;
  Shape shape_;  ///< of gate and up
  Stack gate_;
  Stack up_;
  Stack down_;
};

Inputs random_inputs(const Rig& rig, const ModelConfig& config, int64_t tokens) {
  const int64_t rows = tokens * config.mixture.rule.top_k;
  const auto draw = [&](const char* name, Shape shape) {
    return rig.data.activations(rig.seed_for(str(name, tokens)), rig.activations, shape);
  };
  return {.x = draw("x", {tokens, config.hidden}),
          .gate = draw("gate", {rows, config.mixture.width}),
          .up = draw("up", {rows, config.mixture.width}),
          .dy = draw("dy", {rows, config.hidden})};
}

}  // namespace

void time_experts(const Rig& rig, const Case& work, const Report& report) {
  const ModelConfig config = Slice({}, {}, rig.miniature).config;
  const MixtureConfig& mixture = config.mixture;
  const RandomWeight all{0, 3 * mixture.experts, {mixture.width, config.hidden}, true};
  rig.require_room(all.bytes());
  const Layer layer(rig, config, work.rank);

  for (const int64_t tokens : work.tokens) {
    // Short calls run back to back, each with its own routing, so none finds its weights cached.
    const auto calls = static_cast<int64_t>(std::ceil(64 / std::sqrt(tokens)));
    Random random(rig.seed_for(str("routing", tokens)));
    std::vector<Choices> routings;
    double active = 0;
    for (int64_t call = 0; call < calls; ++call) {
      routings.push_back(choose(*rig.backend, mixture, tokens, random));
      active += static_cast<double>(routings.back().active) / calls;
    }
    const Inputs in = random_inputs(rig, config, tokens);
    const std::vector<Sample> samples = layer.samples(routings.back(), random);
    const ExpertOrder& checked = routings.back().order;

    double error = 0;
    const auto time_forward = [&](bool adapted) {
      const double found =
          layer.forward_error(in, layer.forward(in, checked, adapted), samples, adapted);
      error = std::max(error, found);
      return rig.time(calls, [&](int64_t i) { layer.forward(in, routings[i].order, adapted); });
    };
    const auto floor = [&](bool adapted) {
      return rig.floor(layer.cost(tokens * mixture.rule.top_k, active, adapted));
    };
    const Timing forward = time_forward(false);
    error = std::max(error, layer.backward_error(in, layer.backward(in, checked), samples));
    const Timing backward =
        rig.time(calls, [&](int64_t i) { layer.backward(in, routings[i].order); });

    Row row{{"tokens", tokens},
            {"active_experts", active},
            {"forward_us", 1e6 * forward.seconds},
            {"backward_us", 1e6 * backward.seconds},
            {"floor_us", 1e6 * floor(false)},
            {"of_floor", floor(false) / forward.seconds}};
    if (work.rank > 0) {
      row.push_back({"rank", work.rank});
      row.push_back({"adapted_us", 1e6 * time_forward(true).seconds});
      row.push_back({"adapted_floor_us", 1e6 * floor(true)});
    }
    row.push_back({"error", error});
    row.push_back({"correct", error < Deviation::kTolerance});
    report(row);
  }
}

}  // namespace nybble::bench
