// Sizes at which the CUDA kernels divide their work differently than in the shared suite. Plain
// loops would take too long on all of it, so they check a few rows, and the other rows must have
// the bits that they have in small batches.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

using reference::Form;

class Large : public Kernel {
 protected:
  /// Random matrices, all the same but for NVFP4's global scale, beside the values of the first.
  struct Stack {
    std::shared_ptr<const Weight> weight;
    Table values;
  };

  Stack make_stack(Encoding encoding, Shape shape, int count) {
    Table values(shape.rows, shape.cols);
    std::vector<uint8_t> codes(shape.size() / 2);
    std::vector<uint8_t> scales(shape.size() / kNvfp4Block);
    std::vector<uint16_t> halves(shape.size());
    std::ranges::generate(codes, [&] { return random_.between(0, 255); });
    std::ranges::generate(scales, [&] { return random_.between(48, 64); });
    for (int64_t i = 0; i < shape.size(); ++i) {
      const int code = codes[i / 2] >> (i % 2 * 4) & 15;
      values.values[i] = reference::e2m1(code) * reference::e4m3(scales[i / kNvfp4Block]);
      halves[i] = float_to_bf16(static_cast<float>(values.values[i]));
    }
    const bool packed = encoding == Encoding::nvfp4;
    const void* data = packed ? static_cast<const void*>(codes.data()) : halves.data();
    std::vector<HostMatrix> matrices(
        count, {encoding, shape, static_cast<const std::byte*>(data), scales.data()});
    for (int i = 0; packed && i < count; ++i) {
      matrices[i].global_scale = static_cast<float>(i + 1);
    }
    return {backend().load_weight(matrices), values};
  }

  /// Every row on its own expert of `offsets`, or all on a lone matrix.
  Tensor multiply(const Table& x, const Weight& weight, bool transposed, const Indices& offsets) {
    const Shape shape = weight.shape();
    Tensor y = poisoned(x.rows, transposed ? shape.cols : shape.rows, DType::f32);
    const Product product = {.transposed = transposed,
                             .expert_offsets = offsets.empty() ? Tensor() : put(offsets)};
    backend().matmul(put(x), weight, product, y);
    return y;
  }

  /// The queries from `begin` to `end` of one sequence, whose keys are in rows 0, 1 and so on.
  KeyLayout layout(int begin, int end) {
    return {.offsets = put(Indices{0, end - begin}),
            .sequences = put(Indices(end - begin, 0)),
            .positions = put(consecutive(begin, end - begin)),
            .pages = put(Indices{0}),
            .page_size = int64_t{1} << 20,
            .max_keys = end,
            .max_queries = end - begin};
  }

  /// One sequence. With a `top_k`, each query attends to that many random keys.
  reference::AttentionInputs make_attention(reference::AttentionShape shape, int tokens,
                                            int top_k) {
    reference::AttentionInputs inputs = {
        shape,
        1.5F / std::sqrt(static_cast<float>(shape.key_dim)),
        normal(tokens, shape.heads * shape.key_dim),
        normal(tokens, shape.key_heads * shape.key_dim),
        shape.latent ? Table() : normal(tokens, shape.key_heads * shape.value_dim),
        Table(top_k > 0 ? tokens : 0, top_k, -1)};
    for (int token = 0; token < inputs.selection.rows; ++token) {
      Indices keys = permutation(token + 1);
      keys.resize(std::min(top_k, token + 1));
      std::ranges::sort(keys);
      std::ranges::copy(keys, &inputs.selection(token, 0));
    }
    return inputs;
  }

  struct Forward {
    Attention attention;
    AttentionOutput output;
  };

  Forward attend(const reference::AttentionInputs& inputs, int begin, int end) {
    const auto [heads, key_heads, key_dim, value_dim, latent] = inputs.shape;
    const Indices rows = consecutive(begin, end - begin);
    const bool selects = inputs.selection.cols > 0;
    Forward forward = {
        {put(inputs.queries.pick(rows)), put(inputs.keys), latent ? Tensor() : put(inputs.values),
         selects ? put(inputs.selection.pick(rows), DType::i32) : Tensor(), layout(begin, end),
         heads, key_heads, key_dim, value_dim, inputs.scale},
        {poisoned(end - begin, heads * value_dim), poisoned(end - begin, heads, DType::f32)}};
    backend().attend(forward.attention, forward.output);
    return forward;
  }
};

TEST_P(Large, WritesPassThroughThePinnedMemoryManyTimes) {
  Indices values(int64_t{11} << 20);
  std::iota(values.begin(), values.end(), 0);
  const Indices expected = values;
  const Tensor first = backend().upload(Indices{1, 2, 3});
  const Tensor tensor = backend().upload(values);
  std::ranges::fill(values, -1);
  EXPECT_TRUE(backend().download<int32_t>(tensor) == expected);
  EXPECT_EQ(backend().download<int32_t>(first), (Indices{1, 2, 3}));
}

TEST_P(Large, RequestsForTooMuchMemoryFailAndLeaveTheDeviceUsable) {
  EXPECT_THROW(backend().empty(DType::f32, {int64_t{1} << 20, int64_t{1} << 20}), Error);
  const Tensor x = put_f32(Table::row<double>({1, 2}));
  backend().add(x, x, x);
  expect_equal("sum", x, Table::row<double>({2, 4}));
}

TEST_P(Large, ProductsKeepTheirBitsWhenOneBlockAddsTheSegments) {
  constexpr int kTokens = 4200;
  for (const Encoding encoding : {Encoding::bf16, Encoding::nvfp4}) {
    const auto [weight, values] = make_stack(encoding, {1664, 1408}, 1);
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(str("encoding ", static_cast<int>(encoding), ", transposed ", transposed));
      const Table x = normal(kTokens, transposed ? values.rows : values.cols);
      const Table whole = get(multiply(x, *weight, transposed, {}));
      for (const int64_t count : {1, 20, 50, 300}) {
        const Indices rows = indices(count, kTokens);
        const Tensor y = multiply(x.pick(rows), *weight, transposed, {});
        expect_same_bits(str(count, " rows"), get(y), whole.pick(rows));
        if (count == 20) {
          const Form form = {.transposed = transposed};
          expect_near("y", y,
                      reference::matmul(x.pick(rows), {values}, form, Table(count, y.cols())));
        }
      }
    }
  }
}

TEST_P(Large, ExpertsKeepTheirBitsInEveryTileSize) {
  struct Case {
    int experts, most_rows;
  };
  for (const auto [experts, most_rows] : {Case{256, 12}, Case{70, 100}, Case{9, 900}}) {
    const auto [weight, values] = make_stack(Encoding::nvfp4, {640, 768}, experts);
    Indices offsets = {0};
    Indices last_rows;
    for (int e = 0; e < experts; ++e) {
      offsets.push_back(offsets.back() + random_.between(1, most_rows));
      last_rows.push_back(offsets.back() - 1);
    }
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(str(experts, " experts, transposed ", transposed));
      const Table x = normal(offsets.back(), transposed ? values.rows : values.cols);
      const Table whole = get(multiply(x, *weight, transposed, offsets));
      EXPECT_TRUE(std::ranges::none_of(whole.values, [](double y) { return std::isnan(y); }));
      const Tensor y =
          multiply(x.pick(last_rows), *weight, transposed, consecutive(0, experts + 1));
      expect_same_bits("each expert's last row", get(y), whole.pick(last_rows));

      Table expected = reference::matmul(x.pick(last_rows), {values}, {.transposed = transposed},
                                         Table(experts, y.cols()));
      for (int64_t i = 0; i < y.size(); ++i) {
        const int64_t expert = i / y.cols();
        expected.values[i] *= static_cast<double>(expert + 1);
      }
      expect_near("y", y, expected);
    }
  }
}

TEST_P(Large, TensorsMayPassTwoBillionElements) {
  constexpr int64_t kRows = 140000;
  constexpr int64_t kCols = 16384;
  if (backend().free_bytes() < 3 * kRows * kCols) {
    GTEST_SKIP() << "this GPU has too little free memory";
  }
  const auto [weight, values] = make_stack(Encoding::nvfp4, {kCols, 64}, 1);
  const Table some = normal(8, 64);
  const Indices picks = indices(kRows, some.rows);
  const Indices last(picks.end() - 3, picks.end());
  const Tensor x = poisoned(kRows, 64);
  backend().gather_rows(put(some), put(picks), x);

  const Tensor wide = backend().arena().persistent(DType::bf16, {kRows, kCols});
  backend().matmul(x, *weight, {}, wide);
  backend().add(wide, wide, wide);
  const Tensor end = wide.row_range(kRows - 3, 3);
  expect_near("wide", end,
              reference::matmul(some.pick(last), {values}, {.scale = 2}, Table(3, kCols)));
  backend().matmul(wide, *weight, {.transposed = true}, x);
  expect_near("narrow", x.row_range(kRows - 3, 3),
              reference::matmul(get(end), {values}, {.transposed = true}, Table(3, 64)));
}

TEST_P(Large, AttentionKeepsItsBitsWhenOneBlockMergesTheChunks) {
  struct Case {
    reference::AttentionShape shape;
    int top_k;
  };
  constexpr int kTokens = 1200;
  const Case cases[] = {{{64, 1, 576, 512, true}, 1100},
                        {{20, 1, 576, 512, true}, 0},
                        {{32, 4, 128, 128}, 0},
                        {{4, 1, 48, 32, true}, 1100}};
  for (const auto& [shape, top_k] : cases) {
    SCOPED_TRACE(str(shape.heads, " heads of ", shape.key_dim));
    const reference::AttentionInputs inputs = make_attention(shape, kTokens, top_k);
    const AttentionOutput whole = attend(inputs, 0, kTokens).output;
    for (const auto& [begin, end] : {std::pair(1199, 1200), {500, 540}, {1010, 1050}}) {
      const AttentionOutput part = attend(inputs, begin, end).output;
      expect_same_bits(str("values from ", begin), get(part.values),
                       get(whole.values.row_range(begin, end - begin)));
      expect_same_bits(str("log_sum_exp from ", begin), get(part.log_sum_exp),
                       get(whole.log_sum_exp.row_range(begin, end - begin)));
    }
    const auto expected = reference::attend(inputs, {{kTokens, kTokens - 2}}, {});
    expect_near("values", whole.values.row_range(kTokens - 2, 2), expected.values, kBf16Rounding);
    expect_near("log_sum_exp", whole.log_sum_exp.row_range(kTokens - 2, 2), expected.log_sum_exp);
  }
}

TEST_P(Large, AttentionGradientsSpanChunksAndMagnitudes) {
  struct Case {
    reference::AttentionShape shape;
    int top_k;
    double magnitude;
  };
  constexpr int kTokens = 600;
  const Case cases[] = {{{2, 1, 576, 512, true}, 0, 1e-9},
                        {{2, 1, 576, 512, true}, 550, 1},
                        {{4, 2, 256, 192}, 0, 1e9}};
  for (const auto& [shape, top_k, magnitude] : cases) {
    SCOPED_TRACE(str("keys of ", shape.key_dim, ", gradients near ", magnitude));
    const reference::AttentionInputs inputs = make_attention(shape, kTokens, top_k);
    const Forward forward = attend(inputs, 0, kTokens);
    const Table doutput = normal(kTokens, forward.output.values.cols(), magnitude);
    const AttentionGradients gradients = {
        poisoned(kTokens, inputs.queries.cols), poisoned(kTokens, inputs.keys.cols),
        shape.latent ? Tensor() : poisoned(kTokens, inputs.values.cols)};
    run({gradients.queries, gradients.keys, gradients.values},
        [&, upstream = put(doutput)](Backend& device) {
          device.attend_gradient(forward.attention, forward.output, upstream, gradients);
        });
    const auto expected =
        reference::attend(inputs, {{kTokens}}, {get(forward.output.values), doutput});
    expect_near("dqueries", gradients.queries, expected.dqueries, kBf16Rounding);
    expect_near("dkeys", gradients.keys, expected.dkeys, kBf16Rounding);
    if (gradients.values) {
      expect_near("dvalues", gradients.values, expected.dvalues, kBf16Rounding);
    }
  }
}

TEST_P(Large, AttentionGradientsDoNotHideNaNInIntegers) {
  const Forward forward = attend(make_attention({2, 1, 32, 16}, 40, 0), 0, 40);
  Table doutput = normal(40, 32);
  doutput(39, 5) = std::nan("");
  const AttentionGradients gradients = {put(Table(40, 64)), put(Table(40, 32)), put(Table(40, 16))};
  backend().attend_gradient(forward.attention, forward.output, put(doutput), gradients);
  EXPECT_TRUE(std::isnan(get(gradients.keys)(0, 5)));
  EXPECT_TRUE(std::isnan(get(gradients.values)(0, 5)));
}

TEST_P(Large, IndexerScoresAFewTokensAtATime) {
  constexpr int kKeys = 131072;
  constexpr int kQueries = 600;
  constexpr int kHeads = 40;
  constexpr int kTopK = 2048;
  const Table queries = integers(kQueries, kHeads * 16, -3, 3);
  const Table weights = integers(kQueries, kHeads, -2, 2);
  const Table keys = integers(kKeys, 16, -3, 3);
  const Tensor selection = poisoned(kQueries, kTopK, DType::i32);
  backend().select_keys(
      {put(queries), put_f32(weights), put(keys), layout(kKeys - kQueries, kKeys)}, selection);

  for (const int query : {0, 255, 256, kQueries - 1}) {
    Indices positions = consecutive(0, kKeys - kQueries + query + 1);
    std::vector<double> scores(positions.size());
    for (const int key : positions) {
      for (int64_t head = 0; head < kHeads; ++head) {
        const double* first = &queries(query, 16 * head);
        const double dot = std::inner_product(first, first + 16, &keys(key, 0), 0.0);
        scores[key] += weights(query, head) * std::max(dot, 0.0);
      }
    }
    std::ranges::stable_sort(positions, [&](int a, int b) { return scores[a] > scores[b]; });
    positions.resize(kTopK);
    std::ranges::sort(positions);
    expect_equal(str("query ", query), selection.row_range(query, 1), Table::row(positions));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Large,
                         ::testing::Values(Target{"cuda", DType::bf16},
                                           Target{"cuda_portable", DType::bf16}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace nybble::kernel_test
