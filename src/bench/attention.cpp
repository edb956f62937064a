// One layer's key selection and sparse latent attention over one sequence, forward and backward.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "bench/costs.h"
#include "bench/parts.h"

namespace nybble::bench {
namespace {

using Values = std::span<const float>;

double dot(Values a, Values b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The `index`th run of `size` values.
Values part(Values values, int64_t index, int64_t size) {
  return values.subspan(index * size, size);
}

std::vector<float> read_all(const Rig& rig, const Tensor& tensor) {
  return rig.read_row(tensor.with_cols(tensor.size()), 0);
}

std::vector<int32_t> selected_keys(const Rig& rig, const Tensor& selection, int64_t token) {
  std::vector<int32_t> keys = rig.backend->download<int32_t>(selection.row_range(token, 1));
  std::erase(keys, -1);
  return keys;
}

/// Whether the last token got the right number of keys, and none with a worse score than another's.
bool selects_the_best(const Rig& rig, const Indexing& indexing, const Tensor& selection) {
  const int64_t tokens = selection.rows();
  const int64_t dim = indexing.keys.cols();
  const std::vector<float> keys = read_all(rig, indexing.keys);
  const std::vector<float> query = rig.read_row(indexing.queries, tokens - 1);
  const std::vector<float> weights = rig.read_row(indexing.weights, tokens - 1);
  const std::vector<int32_t> chosen = selected_keys(rig, selection, tokens - 1);

  double worst_in = std::numeric_limits<double>::infinity();
  double best_out = -worst_in;
  int64_t found = 0;
  for (int32_t key = 0; key < tokens; ++key) {
    double score = 0;
    for (int64_t head = 0; head < std::ssize(weights); ++head) {
      score += weights[head] * std::max(dot(part(query, head, dim), part(keys, key, dim)), 0.0);
    }
    if (std::ranges::binary_search(chosen, key)) {
      worst_in = std::min(worst_in, score);
      ++found;
    } else {
      best_out = std::max(best_out, score);
    }
  }
  constexpr double kRounding = 1e-3;  // of f32 sums whose terms reach the hundreds
  return found == std::min(tokens, selection.cols()) && worst_in >= best_out - kRounding;
}

/// Attention's results, and the same in double precision for a few queries and one key.
class Checker {
 public:
  Checker(const Rig& rig, const Attention& attention, const AttentionOutput& output,
          const Tensor& doutput)
      : rig_(rig),
        attention_(attention),
        output_(output),
        doutput_(doutput),
        keys_(read_all(rig, attention.keys)) {}

  double error(const AttentionGradients& gradients) const {
    const int64_t last = attention_.queries.rows() - 1;
    Deviation of_values;
    Deviation of_queries;
    Deviation of_keys;
    for (const int64_t token : {last / 8, last / 2, last}) {
      check_query(token, token % attention_.heads, gradients.queries, of_values, of_queries);
    }
    check_key(std::max<int64_t>(last - 24, 0), gradients.keys, of_keys);
    return worst({of_values, of_queries, of_keys});
  }

 private:
  Values key(int64_t position) const { return part(keys_, position, attention_.key_dim); }

  void check_query(int64_t token, int64_t head, const Tensor& dqueries, Deviation& of_values,
                   Deviation& of_queries) const {
    const auto read = [&](const Tensor& tensor, int64_t dim) {
      return rig_.read_row(tensor.with_cols(dim), token * attention_.heads + head);
    };
    const std::vector<float> query = read(attention_.queries, attention_.key_dim);
    const std::vector<float> dy = read(doutput_, attention_.value_dim);
    const std::vector<int32_t> chosen = selected_keys(rig_, attention_.selection, token);

    std::vector<double> weights;
    weights.reserve(chosen.size());
    double total = 0;
    double mean_dweight = 0;
    for (const int32_t position : chosen) {
      weights.push_back(std::exp(attention_.scale * dot(query, key(position))));
      total += weights.back();
      mean_dweight += weights.back() * dot(dy, key(position));
    }
    mean_dweight /= total;

    std::vector<double> mixed(attention_.key_dim);
    std::vector<double> dquery(attention_.key_dim);
    for (size_t index = 0; index < chosen.size(); ++index) {
      const Values latent = key(chosen[index]);
      const double probability = weights[index] / total;
      const double dscore = attention_.scale * probability * (dot(dy, latent) - mean_dweight);
      for (int64_t column = 0; column < attention_.key_dim; ++column) {
        mixed[column] += probability * latent[column];
        dquery[column] += dscore * latent[column];
      }
    }
    compare(read(output_.values, attention_.value_dim), mixed, of_values);
    compare(read(dqueries, attention_.key_dim), dquery, of_queries);
  }

  /// Takes the softmax's sums and the outputs from the device, to keep the host's work small.
  void check_key(int64_t position, const Tensor& dkeys, Deviation& of_keys) const {
    std::vector<double> dkey(attention_.key_dim);
    for (int64_t token = position; token < attention_.queries.rows(); ++token) {
      if (!std::ranges::binary_search(selected_keys(rig_, attention_.selection, token), position)) {
        continue;
      }
      const std::vector<float> queries = rig_.read_row(attention_.queries, token);
      const std::vector<float> outputs = rig_.read_row(output_.values, token);
      const std::vector<float> doutputs = rig_.read_row(doutput_, token);
      const std::vector<float> log_sums = rig_.read_row(output_.log_sum_exp, token);
      for (int64_t head = 0; head < attention_.heads; ++head) {
        const Values query = part(queries, head, attention_.key_dim);
        const Values dy = part(doutputs, head, attention_.value_dim);
        const double probability =
            std::exp(attention_.scale * dot(query, key(position)) - log_sums[head]);
        const double dweight =
            dot(dy, key(position)) - dot(dy, part(outputs, head, attention_.value_dim));
        for (int64_t column = 0; column < attention_.key_dim; ++column) {
          const double as_value = column < attention_.value_dim ? dy[column] : 0;
          dkey[column] += probability * (attention_.scale * dweight * query[column] + as_value);
        }
      }
    }
    compare(rig_.read_row(dkeys, position), dkey, of_keys);
  }

  static void compare(Values found, const std::vector<double>& expected, Deviation& deviation) {
    for (size_t column = 0; column < found.size(); ++column) {
      deviation.add(found[column], expected[column]);
    }
  }

  const Rig& rig_;
  const Attention& attention_;
  const AttentionOutput& output_;
  const Tensor& doutput_;
  std::vector<float> keys_;
};

Row time_sequence(const Rig& rig, const ModelConfig& config, int64_t tokens) {
  Backend& backend = *rig.backend;
  const auto draw = [&](const char* name, int64_t cols, DType dtype) {
    return rig.data.activations(rig.seed_for(name), dtype, {tokens, cols});
  };
  const std::vector<Token> ids(tokens);
  const Segment whole{ids};
  const KeyLayout layout = pack_batch(backend, {&whole, 1}, {}, nullptr).layout;

  const IndexerConfig& indexer = *config.indexer;
  const Indexing indexing{
      .queries = draw("indexer queries", indexer.heads * indexer.dim, rig.activations),
      .weights = draw("indexer weights", indexer.heads, DType::f32),
      .keys = draw("indexer keys", indexer.dim, rig.activations),
      .layout = layout};
  const int64_t value_dim = config.latent->key_rank;
  const int64_t key_dim = value_dim + config.latent->rope_dim;
  const Attention attention{.queries = draw("queries", config.heads * key_dim, rig.activations),
                            .keys = draw("keys", key_dim, rig.activations),
                            .selection = backend.empty(DType::i32, {tokens, indexer.top_k}),
                            .layout = layout,
                            .heads = config.heads,
                            .key_heads = 1,
                            .key_dim = key_dim,
                            .value_dim = value_dim,
                            .scale = config.softmax_scale};
  const Tensor doutput = draw("doutput", config.heads * value_dim, rig.activations);
  const AttentionOutput output{.values = backend.empty_like(doutput),
                               .log_sum_exp = backend.empty(DType::f32, {tokens, config.heads})};
  const AttentionGradients gradients{.queries = backend.empty_like(attention.queries),
                                     .keys = backend.empty_like(attention.keys)};

  const auto select = [&](int64_t) { backend.select_keys(indexing, attention.selection); };
  const auto forward = [&](int64_t) { backend.attend(attention, output); };
  const auto backward = [&](int64_t) {
    backend.attend_gradient(attention, output, doutput, gradients);
  };
  select(0);
  forward(0);
  backward(0);
  const bool selected = selects_the_best(rig, indexing, attention.selection);
  const double error = Checker(rig, attention, output, doutput).error(gradients);

  const Pass pass{.tokens = tokens};
  const double forward_flops = attention_flops(config, pass);
  const double backward_flops = attention_gradient_flops(config, pass);
  const double select_seconds = rig.time(2, select).seconds;
  const double forward_seconds = rig.time(2, forward).seconds;
  const double backward_seconds = rig.time(1, backward).seconds;
  return {{"tokens", tokens},
          {"select_us", 1e6 * select_seconds},
          {"select_floor_us", 1e6 * rig.floor({.flops = indexer_flops(config, pass)})},
          {"forward_us", 1e6 * forward_seconds},
          {"floor_us", 1e6 * rig.floor({.flops = forward_flops})},
          {"forward_tflops", forward_flops / forward_seconds / 1e12},
          {"backward_us", 1e6 * backward_seconds},
          {"backward_floor_us", 1e6 * rig.floor({.flops = backward_flops})},
          {"backward_tflops", backward_flops / backward_seconds / 1e12},
          {"error", error},
          {"correct", selected && error < Deviation::kTolerance}};
}

}  // namespace

void time_attention(const Rig& rig, const Case& work, const Report& report) {
  const ModelConfig config = Slice({}, {}, rig.miniature).config;
  for (const int64_t tokens : work.tokens) {
    require(tokens > 1, "attention over one token has no gradient to check: take more");
    report(time_sequence(rig, config, tokens));
  }
}

}  // namespace nybble::bench
