#include "backend/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble::kernel_test::reference {
namespace {

using Numbers = std::vector<double>;

Numbers row_of(const Table& table, int64_t row) {
  return table.pick({static_cast<int32_t>(row)}).values;
}

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void add_scaled(double scale, const double* x, int64_t count, double* sums) {
  for (int64_t i = 0; i < count; ++i) {
    sums[i] += scale * x[i];
  }
}

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

double log_sum_exp(const Numbers& x) {
  const double top = *std::max_element(x.begin(), x.end());
  double mass = 0;
  for (const double value : x) {
    mass += std::exp(value - top);
  }
  return top + std::log(mass);
}

Numbers softmax(Numbers x) {
  const double normalizer = log_sum_exp(x);
  for (double& value : x) {
    value = std::exp(value - normalizer);
  }
  return x;
}

/// The indices from the highest score down; among ties, the lowest first.
Indices ranking(const Numbers& scores) {
  Indices order = consecutive(0, std::ssize(scores));
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  return order;
}

/// Calls visit(token, matrix, weight row, first input column, output column) for each weight row
/// that each token meets. "Input" and "output" are those of the product that is not transposed.
template <typename Visit>
void for_each_meeting(int64_t tokens, Shape weight, const Form& form, const Visit& visit) {
  const HeadSplit heads = form.heads.count > 0 ? form.heads : HeadSplit{1, 0, 0, weight.rows};
  for (int64_t token = 0; token < tokens; ++token) {
    int64_t matrix = 0;
    while (!form.offsets.empty() && token >= form.offsets[matrix + 1]) {
      ++matrix;
    }
    for (int64_t head = 0; head < heads.count; ++head) {
      for (int64_t i = 0; i < heads.size; ++i) {
        const int64_t row = head * heads.stride + heads.offset + i;
        visit(token, matrix, row, head * weight.cols, head * heads.size + i);
      }
    }
  }
}

double inverse_rms(const Table& x, int64_t row, double epsilon) {
  return 1 / std::sqrt(dot(&x(row, 0), &x(row, 0), x.cols) / x.cols + epsilon);
}

Numbers expert_scores(const Table& logits, int64_t token, const RouterRule& rule) {
  Numbers scores = row_of(logits, token);
  if (!rule.sigmoid) {
    return softmax(scores);
  }
  std::transform(scores.begin(), scores.end(), scores.begin(), sigmoid);
  return scores;
}

/// Adds one head of one query to the results. `seen` lists the rows of its keys.
void attend_head(const AttentionInputs& in, const Upstream& given, const Indices& seen,
                 int64_t token, int64_t head, int64_t out_row, AttentionResults& out) {
  const auto [heads, key_heads, key_dim, dim, latent] = in.shape;
  const int64_t key_col = head / (heads / key_heads) * key_dim;
  const int64_t value_col = head / (heads / key_heads) * dim;
  const Table& values = latent ? in.keys : in.values;
  const double* query = &in.queries(token, head * key_dim);

  Numbers scores;
  for (const int key : seen) {
    scores.push_back(in.scale * dot(query, &in.keys(key, key_col), key_dim));
  }
  out.log_sum_exp(out_row, head) = log_sum_exp(scores);
  const Numbers weights = softmax(scores);
  double* output = &out.values(out_row, head * dim);
  for (size_t j = 0; j < seen.size(); ++j) {
    add_scaled(weights[j], &values(seen[j], value_col), dim, output);
  }
  if (given.doutput.values.empty()) {
    return;
  }

  const double* upstream = &given.doutput(token, head * dim);
  const double mean = dot(upstream, &given.output(token, head * dim), dim);
  for (size_t j = 0; j < seen.size(); ++j) {
    const int key = seen[j];
    const double dweight = dot(upstream, &values(key, value_col), dim);
    const double dscore = in.scale * weights[j] * (dweight - mean);
    add_scaled(dscore, &in.keys(key, key_col), key_dim, &out.dqueries(token, head * key_dim));
    add_scaled(dscore, query, key_dim, &out.dkeys(key, key_col));
    add_scaled(weights[j], upstream, dim, &(latent ? out.dkeys : out.dvalues)(key, value_col));
  }
}

void renormalize(Numbers& chances) {
  const double mass = std::accumulate(chances.begin(), chances.end(), 0.0);
  for (double& chance : chances) {
    chance /= mass;
  }
}

}  // namespace

double e2m1(int code) {
  const int exponent = code >> 1 & 3;
  const double half = (code & 1) * 0.5;
  const double magnitude = exponent == 0 ? half : std::ldexp(1 + half, exponent - 1);
  return code >= 8 ? -magnitude : magnitude;
}

double e4m3(int byte) {
  const int exponent = byte >> 3;
  const double eighths = (byte & 7) / 8.0;
  return exponent == 0 ? std::ldexp(eighths, -6) : std::ldexp(1 + eighths, exponent - 7);
}

Table matmul(const Table& x, const std::vector<Table>& weights, const Form& form, Table y) {
  if (!form.accumulate) {
    y = Table(y.rows, y.cols);
  }
  const Shape shape = {weights[0].rows, weights[0].cols};
  const auto meet = [&](int64_t token, int64_t matrix, int64_t row, int64_t in, int64_t out) {
    const double* w = &weights[matrix](row, 0);
    if (form.transposed) {
      add_scaled(form.scale * x(token, out), w, shape.cols, &y(token, in));
    } else {
      y(token, out) += form.scale * dot(&x(token, in), w, shape.cols);
    }
  };
  for_each_meeting(x.rows, shape, form, meet);
  return y;
}

Table matmul_weight_gradient(const Table& x, const Table& dy, const Form& form, Table dw) {
  const int64_t matrices = form.offsets.empty() ? 1 : std::ssize(form.offsets) - 1;
  const Shape shape = {dw.rows / matrices, dw.cols};
  const auto meet = [&](int64_t token, int64_t matrix, int64_t row, int64_t in, int64_t out) {
    double* sums = &dw(matrix * shape.rows + row, 0);
    if (form.transposed) {
      add_scaled(form.scale * x(token, out), &dy(token, in), shape.cols, sums);
    } else {
      add_scaled(form.scale * dy(token, out), &x(token, in), shape.cols, sums);
    }
  };
  for_each_meeting(x.rows, shape, form, meet);
  return dw;
}

Table add_rows(const Table& x, const Indices& rows, Table sums) {
  for (int64_t i = 0; i < x.rows; ++i) {
    add_scaled(1, &x(i, 0), x.cols, &sums(rows[i], 0));
  }
  return sums;
}

Table rms_norm(const Table& x, const Table& gain, double epsilon) {
  Table y(x.rows, x.cols);
  for (int64_t row = 0; row < x.rows; ++row) {
    const double scale = inverse_rms(x, row, epsilon);
    for (int64_t col = 0; col < x.cols; ++col) {
      y(row, col) = x(row, col) * scale * gain(0, col);
    }
  }
  return y;
}

NormGradients rms_norm_gradient(const Table& x, const Table& gain, double epsilon, const Table& dy,
                                Table dgain) {
  Table dx(x.rows, x.cols);
  for (int64_t row = 0; row < x.rows; ++row) {
    const double scale = inverse_rms(x, row, epsilon);
    double dscale = 0;
    for (int64_t col = 0; col < x.cols; ++col) {
      dscale += dy(row, col) * x(row, col) * gain(0, col);
      dgain(0, col) += dy(row, col) * x(row, col) * scale;
    }
    for (int64_t col = 0; col < x.cols; ++col) {
      const double slope = -std::pow(scale, 3) * x(row, col) / x.cols;
      dx(row, col) = dy(row, col) * scale * gain(0, col) + dscale * slope;
    }
  }
  return {dx, dgain};
}

Table layer_norm(const Table& x, const Table& gain, const Table& bias, double epsilon) {
  Table centred = x;
  for (int64_t row = 0; row < x.rows; ++row) {
    const double mean = std::accumulate(&x(row, 0), &x(row, 0) + x.cols, 0.0) / x.cols;
    for (int64_t col = 0; col < x.cols; ++col) {
      centred(row, col) -= mean;
    }
  }
  return add_rows(bias.pick(Indices(x.rows, 0)), consecutive(0, x.rows),
                  rms_norm(centred, gain, epsilon));
}

Swiglu swiglu(const Table& gate, const Table& up, const Table& dy) {
  Swiglu out = {gate, gate, gate};
  for (size_t i = 0; i < gate.values.size(); ++i) {
    const double g = gate.values[i];
    const double slope = sigmoid(g) + g * sigmoid(g) * sigmoid(-g);
    out.y.values[i] = g * sigmoid(g) * up.values[i];
    out.dgate.values[i] = dy.values[i] * slope * up.values[i];
    out.dup.values[i] = dy.values[i] * g * sigmoid(g);
  }
  return out;
}

Table rope_angles(const Indices& positions, const Table& frequencies, double magnitude) {
  Table angles(std::ssize(positions), 2 * frequencies.cols);
  for (int64_t row = 0; row < angles.rows; ++row) {
    for (int64_t i = 0; i < frequencies.cols; ++i) {
      const double angle = static_cast<float>(positions[row] * frequencies(0, i));
      angles(row, i) = magnitude * std::cos(angle);
      angles(row, frequencies.cols + i) = magnitude * std::sin(angle);
    }
  }
  return angles;
}

Table rope(const Table& x, const Table& angles, const Rotation& rotation) {
  Table y = x;
  const int64_t half = angles.cols / 2;
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = rotation.offset; first < x.cols; first += rotation.head_dim) {
      for (int64_t i = 0; i < half; ++i) {
        const int64_t a = first + (rotation.interleaved ? 2 * i : i);
        const int64_t b = a + (rotation.interleaved ? 1 : half);
        const double sine = angles(row, half + i) * (rotation.inverse ? -1 : 1);
        y(row, a) = x(row, a) * angles(row, i) - x(row, b) * sine;
        y(row, b) = x(row, b) * angles(row, i) + x(row, a) * sine;
      }
    }
  }
  return y;
}

Indices query_rows(const std::vector<Sequence>& batch) {
  Indices rows;
  int first = 0;
  for (const Sequence& sequence : batch) {
    for (int position = sequence.begin; position < sequence.end; ++position) {
      rows.push_back(first + position);
    }
    first += sequence.length;
  }
  return rows;
}

AttentionResults attend(const AttentionInputs& inputs, const std::vector<Sequence>& batch,
                        const Upstream& upstream) {
  const AttentionShape& shape = inputs.shape;
  const int64_t queries = std::ssize(query_rows(batch));
  AttentionResults out = {
      Table(queries, shape.heads * shape.value_dim), Table(queries, shape.heads),
      Table(inputs.queries.rows, inputs.queries.cols), Table(inputs.keys.rows, inputs.keys.cols),
      Table(inputs.values.rows, inputs.values.cols)};
  int first = 0;
  int64_t out_row = 0;
  for (const Sequence& sequence : batch) {
    for (int position = sequence.begin; position < sequence.end; ++position, ++out_row) {
      Indices seen = consecutive(first, position + 1);
      if (!inputs.selection.values.empty()) {
        const Numbers listed = row_of(inputs.selection, first + position);
        std::erase_if(seen, [&](int key) { return std::ranges::count(listed, key - first) == 0; });
      }
      for (int64_t head = 0; head < shape.heads; ++head) {
        attend_head(inputs, upstream, seen, first + position, head, out_row, out);
      }
    }
    first += sequence.length;
  }
  return out;
}

Table select_keys(const Table& queries, const Table& weights, const Table& keys,
                  const std::vector<Sequence>& batch, int64_t top_k) {
  Table selection(queries.rows, top_k, -1);
  int first = 0;
  for (const Sequence& sequence : batch) {
    for (int token = first + sequence.begin; token < first + sequence.end; ++token) {
      Numbers scores(token - first + 1);
      for (int key = first; key <= token; ++key) {
        for (int64_t head = 0; head < weights.cols; ++head) {
          const double product = dot(&queries(token, head * keys.cols), &keys(key, 0), keys.cols);
          scores[key - first] += weights(token, head) * std::max(product, 0.0);
        }
      }
      Indices best = ranking(scores);
      best.resize(std::min<size_t>(top_k, best.size()));
      std::sort(best.begin(), best.end());
      std::copy(best.begin(), best.end(), &selection(token, 0));
    }
    first += sequence.length;
  }
  return selection.pick(query_rows(batch));
}

Table choose_experts(const Table& logits, const Table& bias, const RouterRule& rule) {
  Table experts(logits.rows, rule.top_k);
  const int64_t size = logits.cols / rule.groups;
  for (int64_t token = 0; token < logits.rows; ++token) {
    Numbers scores = expert_scores(logits, token, rule);
    add_scaled(1, bias.values.data(), bias.cols, scores.data());
    Indices order = ranking(scores);

    Numbers group_scores(rule.groups);
    Indices counted(rule.groups);
    for (const int expert : order) {
      if (counted[expert / size]++ < 2) {
        group_scores[expert / size] += scores[expert];
      }
    }
    Indices kept = ranking(group_scores);
    kept.resize(rule.kept_groups);
    std::erase_if(order, [&](int expert) { return std::ranges::count(kept, expert / size) == 0; });
    std::copy_n(order.begin(), rule.top_k, &experts(token, 0));
  }
  return experts;
}

Table gates(const Table& logits, const RouterRule& rule, const Table& experts) {
  Table out(logits.rows, rule.top_k);
  for (int64_t token = 0; token < logits.rows; ++token) {
    const Numbers scores = expert_scores(logits, token, rule);
    double total = 1e-20;
    for (int64_t k = 0; k < rule.top_k; ++k) {
      total += scores[experts.index(token, k)];
    }
    for (int64_t k = 0; k < rule.top_k; ++k) {
      out(token, k) = rule.scale * scores[experts.index(token, k)] / (rule.normalize ? total : 1);
    }
  }
  return out;
}

Table route_gradient(Table logits, const RouterRule& rule, const Table& experts,
                     const Table& dgates) {
  constexpr double kStep = 1e-5;
  Table dlogits(logits.rows, logits.cols);
  for (int64_t expert = 0; expert < logits.cols; ++expert) {
    const auto gates_after = [&](double step) {
      for (int64_t token = 0; token < logits.rows; ++token) {
        logits(token, expert) += step;
      }
      return gates(logits, rule, experts);
    };
    const Table above = gates_after(kStep);
    const Table below = gates_after(-2 * kStep);
    gates_after(kStep);
    for (int64_t token = 0; token < logits.rows; ++token) {
      for (int64_t k = 0; k < rule.top_k; ++k) {
        const double slope = (above(token, k) - below(token, k)) / (2 * kStep);
        dlogits(token, expert) += dgates(token, k) * slope;
      }
    }
  }
  return dlogits;
}

Order sort_by_expert(const Table& experts, int64_t count) {
  Order order = {{0}, {}, experts};
  for (int64_t expert = 0; expert < count; ++expert) {
    for (int32_t token = 0; token < experts.rows; ++token) {
      for (int64_t k = 0; k < experts.cols; ++k) {
        if (experts.index(token, k) == expert) {
          order.rows(token, k) = static_cast<double>(order.tokens.size());
          order.tokens.push_back(token);
        }
      }
    }
    order.offsets.push_back(static_cast<int32_t>(order.tokens.size()));
  }
  return order;
}

Combination combine(const Table& x, const Table& rows, const Table& gates, const Table& dy) {
  Combination out = {Table(dy.rows, dy.cols), Table(x.rows, x.cols), gates};
  for (int64_t token = 0; token < rows.rows; ++token) {
    for (int64_t k = 0; k < rows.cols; ++k) {
      const int64_t row = rows.index(token, k);
      add_scaled(gates(token, k), &x(row, 0), x.cols, &out.y(token, 0));
      add_scaled(gates(token, k), &dy(token, 0), x.cols, &out.dx(row, 0));
      out.dgates(token, k) = dot(&x(row, 0), &dy(token, 0), x.cols);
    }
  }
  return out;
}

Scores score_tokens(const Table& logits, const Indices& tokens, const Table& temperatures,
                    const Table& dlogprobs, const Table& dentropies) {
  const Table zeros(1, logits.rows);
  Scores out = {zeros, zeros, zeros, logits};
  for (int64_t row = 0; row < logits.rows; ++row) {
    Numbers scaled(logits.cols);
    add_scaled(1 / temperatures(0, row), &logits(row, 0), logits.cols, scaled.data());
    const Numbers chances = softmax(scaled);
    const auto surprise = [&](int64_t i) { return chances[i] > 0 ? -std::log(chances[i]) : 0; };
    out.log_sum_exp(0, row) = log_sum_exp(scaled);
    out.logprobs(0, row) = scaled[tokens[row]] - out.log_sum_exp(0, row);
    for (int64_t i = 0; i < logits.cols; ++i) {
      out.entropies(0, row) += chances[i] * surprise(i);
    }
    for (int64_t i = 0; i < logits.cols; ++i) {
      const double by_logprob = (i == tokens[row] ? 1 : 0) - chances[i];
      const double by_entropy = chances[i] * (surprise(i) - out.entropies(0, row));
      out.dlogits(row, i) =
          (dlogprobs(0, row) * by_logprob + dentropies(0, row) * by_entropy) / temperatures(0, row);
    }
  }
  return out;
}

Numbers sampling_distribution(const Numbers& logits, const Filters& filters) {
  const Indices order = ranking(logits);
  Numbers chances(logits.size());
  if (filters.temperature == 0) {
    chances[order[0]] = 1;
    return chances;
  }
  add_scaled(1.0 / filters.temperature, logits.data(), std::ssize(logits), chances.data());
  chances = softmax(chances);
  const auto drop_below = [&](double edge) {
    std::ranges::replace_if(chances, [&](double chance) { return chance < edge; }, 0.0);
    renormalize(chances);
  };

  if (filters.top_k > 0 && filters.top_k < std::ssize(logits)) {
    drop_below(chances[order[filters.top_k - 1]]);
  }
  double mass = 0;
  for (const int token : order) {
    mass += chances[token];
    if (filters.top_p < 1 && mass >= filters.top_p) {
      drop_below(chances[token]);
      break;
    }
  }
  drop_below(filters.min_p * chances[order[0]]);
  return chances;
}

AdamState adamw(AdamState state, const Table& gradient, const AdamUpdate& update) {
  for (size_t i = 0; i < gradient.values.size(); ++i) {
    const double g = gradient.values[i] * update.gradient_scale;
    double& mean = state.mean.values[i];
    double& variance = state.variance.values[i];
    mean = update.beta1 * mean + (1.0 - update.beta1) * g;
    variance = update.beta2 * variance + (1.0 - update.beta2) * g * g;
    const double direction = mean / update.mean_correction /
                             (std::sqrt(variance / update.variance_correction) + update.epsilon);
    double& master = state.master.values[i];
    master -= update.learning_rate * (update.weight_decay * master + direction);
  }
  return state;
}

}  // namespace nybble::kernel_test::reference
