#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

using reference::AttentionInputs;
using reference::AttentionShape;
using Batch = std::vector<reference::Sequence>;

constexpr AttentionShape kSmallLatent = {4, 1, 48, 32, true};
constexpr AttentionShape kGlm = {64, 1, 576, 512, true};
constexpr AttentionShape kShapes[] = {
    kSmallLatent, {9, 3, 64, 64}, {2, 2, 16, 16}, {4, 2, 128, 128}, {10, 1, 80, 48},
};

std::string describe(const Batch& batch) {
  std::string text = "queries";
  for (const auto& [length, begin, end] : batch) {
    text += str(" [", begin, ", ", end, ")");
  }
  return text;
}

std::string describe(const AttentionInputs& inputs) {
  const auto [heads, key_heads, key_dim, value_dim, latent] = inputs.shape;
  return str(heads, " heads on ", key_heads, ", ", key_dim, "/", value_dim,
             latent ? ", latent" : "", ", top_k ", inputs.selection.cols);
}

int64_t total_length(const Batch& batch) {
  int64_t total = 0;
  for (const reference::Sequence& sequence : batch) {
    total += sequence.length;
  }
  return total;
}

/// A layout, and for each row of its storage the token that it holds, or -1.
struct Storage {
  KeyLayout layout;
  Indices tokens;
};

class Attending : public Kernel {
 protected:
  /// Scattered pages hold only the visible keys. Otherwise the rows are the batch's own.
  Storage store(const Batch& batch, int64_t page_size, bool scattered) {
    Storage storage = {{.page_size = page_size, .max_keys = least_max_keys_},
                       consecutive(0, total_length(batch))};
    Indices offsets = {0};
    Indices sequences;
    Indices positions;
    for (const auto& [length, begin, end] : batch) {
      for (int position = begin; position < end; ++position) {
        sequences.push_back(static_cast<int32_t>(offsets.size() - 1));
        positions.push_back(position);
      }
      offsets.push_back(static_cast<int32_t>(positions.size()));
      storage.layout.max_keys = std::max<int64_t>(storage.layout.max_keys, end);
      storage.layout.max_queries = std::max<int64_t>(storage.layout.max_queries, end - begin);
    }

    Table pages(std::ssize(batch), ceil_div(storage.layout.max_keys, page_size));
    const Indices slots = permutation(std::ssize(pages.values));
    if (scattered) {
      storage.tokens.assign(slots.size() * page_size, -1);
    }
    for (int s = 0, first = 0; s < pages.rows; first += batch[s++].length) {
      for (int position = 0; position < batch[s].end; ++position) {
        const int64_t page = position / page_size;
        const int64_t row =
            scattered ? slots[s * pages.cols + page] * page_size : first + page * page_size;
        pages(s, page) = static_cast<double>(row);
        storage.tokens[row + position % page_size] = first + position;
      }
    }
    storage.layout.offsets = put(offsets);
    storage.layout.sequences = put(sequences);
    storage.layout.positions = put(positions);
    storage.layout.pages = put(pages, DType::i32);
    return storage;
  }

  Tensor put_stored(const Table& table, const Storage& storage) {
    Table stored(std::ssize(storage.tokens), table.cols, std::nan(""));
    for (int64_t row = 0; row < stored.rows; ++row) {
      if (storage.tokens[row] >= 0) {
        std::copy_n(&table(storage.tokens[row], 0), table.cols, &stored(row, 0));
      }
    }
    return put(stored);
  }

  /// With a `top_k`, each query attends to that many random keys.
  AttentionInputs make(AttentionShape shape, const Batch& batch, int64_t top_k = 0) {
    const int64_t tokens = total_length(batch);
    AttentionInputs inputs = {shape, 1.5F / std::sqrt(static_cast<float>(shape.key_dim)),
                              Table(tokens, shape.heads * shape.key_dim),
                              normal(tokens, shape.key_heads * shape.key_dim)};
    for (const int32_t row : reference::query_rows(batch)) {
      std::ranges::copy(normal(1, inputs.queries.cols).values, &inputs.queries(row, 0));
    }
    if (!shape.latent) {
      inputs.values = normal(tokens, shape.key_heads * shape.value_dim);
    }
    if (top_k > 0) {
      inputs.selection = Table(tokens, top_k, -1);
      int64_t token = 0;
      for (const reference::Sequence& sequence : batch) {
        for (int64_t visible = 1; visible <= sequence.length; ++visible) {
          Indices keys = permutation(visible);
          keys.resize(std::min(top_k, visible));
          std::ranges::sort(keys);
          std::ranges::copy(keys, &inputs.selection(token++, 0));
        }
      }
    }
    return inputs;
  }

  struct Forward {
    Attention attention;
    AttentionOutput output;
  };

  Forward attend(const AttentionInputs& inputs, const Batch& batch, int64_t page_size,
                 bool scattered) {
    const auto [heads, key_heads, key_dim, value_dim, latent] = inputs.shape;
    const Storage storage = store(batch, page_size, scattered);
    const Indices rows = reference::query_rows(batch);
    const bool selects = inputs.selection.cols > 0;
    Forward forward = {
        {.queries = put(inputs.queries.pick(rows)),
         .keys = put_stored(inputs.keys, storage),
         .values = latent ? Tensor() : put_stored(inputs.values, storage),
         .selection = selects ? put(inputs.selection.pick(rows), DType::i32) : Tensor(),
         .layout = storage.layout,
         .heads = heads,
         .key_heads = key_heads,
         .key_dim = key_dim,
         .value_dim = value_dim,
         .scale = inputs.scale},
        {poisoned(std::ssize(rows), heads * value_dim),
         poisoned(std::ssize(rows), heads, DType::f32)}};
    run({forward.output.values, forward.output.log_sum_exp},
        [&](Backend& device) { device.attend(forward.attention, forward.output); });
    return forward;
  }

  void expect_output(const AttentionOutput& output, const reference::AttentionResults& expected) {
    // Tensor cores take the probabilities in bf16.
    expect_near("values", output.values, expected.values,
                on_gpu() ? kBf16Rounding : kF32Arithmetic);
    expect_near("log_sum_exp", output.log_sum_exp, expected.log_sum_exp);
  }

  void check_cached(const AttentionInputs& inputs, const Batch& batch, int64_t page_size) {
    SCOPED_TRACE(str(describe(inputs), ", ", describe(batch), ", pages of ", page_size));
    expect_output(attend(inputs, batch, page_size, true).output,
                  reference::attend(inputs, batch, {}));
  }

  void check_training(const AttentionInputs& inputs, const Batch& batch) {
    SCOPED_TRACE(str(describe(inputs), ", ", describe(batch)));
    const Forward forward = attend(inputs, batch, 64, false);
    const Table doutput = normal(inputs.queries.rows, forward.output.values.cols());
    const Indices rows = reference::query_rows(batch);
    const AttentionGradients gradients = {
        poisoned(std::ssize(rows), inputs.queries.cols),
        poisoned(inputs.keys.rows, inputs.keys.cols),
        inputs.shape.latent ? Tensor() : poisoned(inputs.values.rows, inputs.values.cols)};
    run({gradients.queries, gradients.keys, gradients.values},
        [&, upstream = put(doutput.pick(rows))](Backend& device) {
          device.attend_gradient(forward.attention, forward.output, upstream, gradients);
        });

    // Tensor cores take the probabilities and the scores' gradients in bf16.
    const double slack = on_gpu() ? kBf16Rounding : kF32Arithmetic;
    Indices outputs(doutput.rows);
    std::iota(outputs.end() - std::ssize(rows), outputs.end(), 0);
    const reference::AttentionResults expected =
        reference::attend(inputs, batch, {get(forward.output.values).pick(outputs), doutput});
    expect_output(forward.output, expected);
    expect_near("dqueries", gradients.queries, expected.dqueries.pick(rows), slack);
    expect_near("dkeys", gradients.keys, expected.dkeys, slack);
    if (gradients.values) {
      expect_near("dvalues", gradients.values, expected.dvalues, slack);
    }
  }

  struct Indexer {
    Table queries;
    Table weights;
    Table keys;
  };

  Tensor select(const Indexer& indexer, const Batch& batch, int64_t top_k, int64_t page_size,
                bool scattered) {
    const Storage storage = store(batch, page_size, scattered);
    const Indices rows = reference::query_rows(batch);
    const Indexing indexing = {put(indexer.queries.pick(rows)), put_f32(indexer.weights.pick(rows)),
                               put_stored(indexer.keys, storage), storage.layout};
    Tensor selection = poisoned(std::ssize(rows), top_k, DType::i32);
    run({selection}, [&](Backend& device) { device.select_keys(indexing, selection); });
    return selection;
  }

  /// A layout's max_keys is only an upper bound, and this loosens it.
  int64_t least_max_keys_ = 0;
};

TEST_P(Attending, TrainsOnPackedSequences) {
  const Batch batch = {{1}, {131}, {17}, {64}};
  for (const AttentionShape& shape : kShapes) {
    check_training(make(shape, batch), batch);
    check_training(make(shape, batch, 8), batch);
  }
  check_training(make(kSmallLatent, batch, 70), batch);
}

TEST_P(Attending, TrainsOnTheLastRowsOfABatch) {
  const Batch batch = {{9, 9}, {70, 55}, {20}};
  for (const int64_t top_k : {0, 12}) {
    check_training(make(kSmallLatent, batch, top_k), batch);
  }
}

TEST_P(Attending, ReadsScatteredPages) {
  const Batch decode = {{1}, {200, 199}, {65, 64}, {16, 15}};
  const Batch chunks = {{150, 61, 140}, {5}, {33, 32}};
  for (const AttentionShape& shape : kShapes) {
    for (const int64_t top_k : {0, 24}) {
      check_cached(make(shape, decode, top_k), decode, 16);
      check_cached(make(shape, chunks, top_k), chunks, top_k == 0 ? 64 : 4);
    }
  }
}

TEST_P(Attending, TakesGlmsShape) {
  const Batch cached = {{300, 298}};
  AttentionInputs inputs = make(kGlm, cached, 200);
  check_cached(inputs, cached, 64);
  inputs.selection = {};
  check_cached(inputs, cached, 64);
  const Batch whole = {{36}, {3}};
  check_training(make(kGlm, whole), whole);
  check_training(make(kGlm, whole, 8), whole);
}

TEST_P(Attending, ReachesThousandsOfKeys) {
  const Batch batch = {{4100, 4094}};
  AttentionInputs inputs = make(kSmallLatent, batch);
  check_cached(inputs, batch, 16);
  inputs.scale *= 8;  // scores of up to about fifty
  check_cached(inputs, batch, 256);
}

TEST_P(Attending, TakesNoTokens) {
  check_training(make(kSmallLatent, {}), {});
  check_training(make(kShapes[1], {}, 8), {});
  EXPECT_EQ(select({Table(0, 32), Table(0, 2), Table(0, 16)}, {}, 8, 16, false).rows(), 0);
}

TEST_P(Attending, GivesTheSameBitsHoweverItIsBatchedAndPaged) {
  const Batch whole = {{70}, {600}};
  const Batch parts[] = {{{70, 69}, {600, 599}},
                         {{70, 0, 1}, {600, 256, 257}},
                         {{70, 3, 68}, {600, 500, 503}},
                         {{70, 63, 65}, {600, 411, 600}}};
  for (const AttentionShape& shape : {kSmallLatent, AttentionShape{6, 2, 64, 64}}) {
    for (const int64_t top_k : {0, 66}) {
      const AttentionInputs inputs = make(shape, whole, top_k);
      const AttentionOutput expected = attend(inputs, whole, 1024, false).output;
      for (const Batch& part : parts) {
        SCOPED_TRACE(str(describe(inputs), ", ", describe(part)));
        const AttentionOutput output = attend(inputs, part, 16, true).output;
        const Indices rows = reference::query_rows(part);
        expect_same_bits("values", get(output.values), get(expected.values).pick(rows));
        expect_same_bits("log_sum_exp", get(output.log_sum_exp),
                         get(expected.log_sum_exp).pick(rows));
      }
    }
  }
}

TEST_P(Attending, GivesTheSameBitsWhenEveryKeyIsListed) {
  const Batch batch = {{140}, {9}};
  for (const AttentionShape& shape : {kSmallLatent, kShapes[1]}) {
    AttentionInputs inputs = make(shape, batch, 160);
    const AttentionOutput listed = attend(inputs, batch, 16, true).output;
    inputs.selection = {};
    const AttentionOutput plain = attend(inputs, batch, 16, true).output;
    expect_same_bits("values", get(listed.values), get(plain.values));
    expect_same_bits("log_sum_exp", get(listed.log_sum_exp), get(plain.log_sum_exp));
  }
}

TEST_P(Attending, SelectsTheBestKeysAndTheEarliestTies) {
  struct Case {
    int64_t heads, dim, top_k;
    Batch batch;
  };
  const Case cases[] = {{2, 16, 8, {{7}, {8}, {9}, {64}}},
                        {1, 32, 1, {{40}}},
                        {3, 48, 33, {{150, 20, 140}, {90, 89}, {1}}},
                        {32, 128, 64, {{300, 290}}},
                        {4, 16, 2048, {{5000, 4998}, {2050, 2046}}}};
  for (const auto& [heads, dim, top_k, batch] : cases) {
    // Small integers make every sum exact, and give many ties, of both zeros too.
    const int64_t tokens = total_length(batch);
    const Indexer indexer = {integers(tokens, heads * dim, -1, 1), integers(tokens, heads, -2, 2),
                             integers(tokens, dim, -1, 1)};
    expect_equal(
        str(heads, " heads of ", dim, ", ", describe(batch)),
        select(indexer, batch, top_k, 16, true),
        reference::select_keys(indexer.queries, indexer.weights, indexer.keys, batch, top_k));
  }
}

TEST_P(Attending, SelectsTheSameKeysHoweverItIsBatchedAndPaged) {
  const Batch whole = {{40}, {330}};
  const Indexer indexer = {normal(370, 4 * 32), normal_f32(370, 4), normal(370, 32)};
  const Table expected = get(select(indexer, whole, 20, 512, false));
  for (const Batch& part : {Batch{{40, 39}, {330, 329}}, Batch{{40, 15, 25}, {330, 100, 300}}}) {
    expect_equal(describe(part), select(indexer, part, 20, 4, true),
                 expected.pick(reference::query_rows(part)));
  }
}

NYBBLE_ON_EVERY_TARGET(Attending);

/// GLM-5.2's and DeepSeek-V3.2's widths, for which Hopper has kernels of its own, at the sizes
/// where those divide their work differently.
class AttendingAtFullWidth : public Attending {
 protected:
  static constexpr AttentionShape kDeepSeek = {128, 1, 576, 512, true};

  void expect_bits_of_whole(const AttentionInputs& inputs, const Batch& whole,
                            const std::vector<Batch>& parts) {
    const AttentionOutput output = attend(inputs, whole, 1024, false).output;
    const Table values = get(output.values);
    const Table log_sum_exp = get(output.log_sum_exp);
    for (const Batch& part : parts) {
      SCOPED_TRACE(str(describe(inputs), ", ", describe(part)));
      const AttentionOutput partial = attend(inputs, part, 16, true).output;
      const Indices rows = reference::query_rows(part);
      expect_same_bits("values", get(partial.values), values.pick(rows));
      expect_same_bits("log_sum_exp", get(partial.log_sum_exp), log_sum_exp.pick(rows));
    }
  }

  /// By plain loops, for one query. Tables of all queries would be too large for long sequences.
  static Table best_keys(const Indexer& indexer, int64_t query, const Indices& keys,
                         int64_t top_k) {
    const int64_t dim = indexer.keys.cols;
    std::vector<double> scores(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      for (int64_t head = 0; head < indexer.weights.cols; ++head) {
        const double* first = &indexer.queries(query, head * dim);
        const double dot = std::inner_product(first, first + dim, &indexer.keys(keys[i], 0), 0.0);
        scores[i] += indexer.weights(query, head) * std::max(dot, 0.0);
      }
    }
    Indices best = consecutive(0, std::ssize(keys));
    std::ranges::stable_sort(best, [&](int a, int b) { return scores[a] > scores[b]; });
    best.resize(top_k);
    std::ranges::sort(best);
    return Table::row(best);
  }
};

TEST_P(AttendingAtFullWidth, ReadsLongListsWithSharpScores) {
  const Batch batch = {{1100, 1099}, {65, 63}};
  AttentionInputs inputs = make(kGlm, batch, 1030);
  check_cached(inputs, batch, 16);
  inputs.scale *= 8;
  check_cached(inputs, batch, 1);
  check_cached(make(kDeepSeek, {{130, 127}}), {{130, 127}}, 64);
}

TEST_P(AttendingAtFullWidth, GivesTheSameBitsInEveryBatchSize) {
  const Batch whole = {{2}, {330}};
  std::vector<Batch> parts;
  for (const int tokens : {1, 3, 7, 20, 40}) {
    parts.push_back({{2, 1}, {330, 330 - tokens}});
  }
  AttentionInputs inputs = make(kGlm, whole, 270);
  expect_bits_of_whole(inputs, whole, parts);

  // Tiles whose weights underflow beside those of others, and a loose bound on the keys.
  inputs.selection = {};
  inputs.scale *= 64;
  least_max_keys_ = 1000;
  expect_bits_of_whole(inputs, whole, parts);
}

TEST_P(AttendingAtFullWidth, GivesTheSameBitsWhenEveryKeyIsListed) {
  for (const Batch& batch : {Batch{{140, 139}}, Batch{{140, 90}, {3}}}) {
    AttentionInputs inputs = make(kGlm, batch, 200);
    const AttentionOutput listed = attend(inputs, batch, 16, true).output;
    inputs.selection = {};
    const AttentionOutput plain = attend(inputs, batch, 16, true).output;
    expect_same_bits("values", get(listed.values), get(plain.values));
    expect_same_bits("log_sum_exp", get(listed.log_sum_exp), get(plain.log_sum_exp));
  }
}

TEST_P(AttendingAtFullWidth, TrainsOnPackedSequences) {
  const Batch batch = {{190}, {1}, {80}};
  check_training(make(kGlm, batch, 66), batch);
  check_training(make(kDeepSeek, {{5}, {20}}, 8), {{5}, {20}});

  least_max_keys_ = 1 << 16;  // so few tokens' gradients are made at a time
  check_training(make(kGlm, {{3}, {70}}), {{3}, {70}});
}

TEST_P(AttendingAtFullWidth, TrainsOnTheLastRowsOfABatch) {
  const Batch batch = {{300, 300}, {600, 570}, {20}};
  check_training(make(kGlm, batch, 66), batch);

  least_max_keys_ = 1 << 16;
  check_training(make(kGlm, {{3, 3}, {110, 45}}), {{3, 3}, {110, 45}});
}

TEST_P(AttendingAtFullWidth, TrainsOnThousandsOfTokens) {
  constexpr int kLength = 29;
  constexpr int kCopies = 150;
  constexpr int kTokens = kLength * kCopies;
  Indices rows(kTokens);
  std::ranges::generate(rows, [token = 0]() mutable { return token++ % kLength; });
  const auto repeated = [&](const Tensor& once) {
    Tensor all = backend().empty(once.dtype(), {kTokens, once.cols()});
    backend().gather_rows(once, put(rows), all);
    return all;
  };

  const AttentionInputs inputs = make(kGlm, {{kLength}});
  const Table doutput = normal(kLength, kGlm.heads * kGlm.value_dim);
  auto [attention, once] = attend(inputs, {{kLength}}, 64, false);
  attention.queries = repeated(attention.queries);
  attention.keys = repeated(attention.keys);
  attention.layout = store(Batch(kCopies, {kLength}), 64, false).layout;
  const AttentionGradients gradients = {backend().empty_like(attention.queries),
                                        poisoned(kTokens, kGlm.key_dim)};
  backend().attend_gradient(attention, {repeated(once.values), repeated(once.log_sum_exp)},
                            repeated(put(doutput)), gradients);

  const auto expected = reference::attend(inputs, {{kLength}}, {get(once.values), doutput});
  expect_near("dkeys", gradients.keys, expected.dkeys.pick(rows), kBf16Rounding);
  const Tensor first = gradients.queries.row_range(0, kLength);
  expect_near("dqueries", first, expected.dqueries, kBf16Rounding);
  expect_same_bits("the last copy's dqueries",
                   get(gradients.queries.row_range(kTokens - kLength, kLength)), get(first));
}

TEST_P(AttendingAtFullWidth, SelectsForPrefillAndDecodeAtOnce) {
  const Batch mixed = {{75}, {300, 299}, {9, 8}, {200, 179}};
  const Batch decode = {{75, 74}, {300, 299}, {9, 8}, {200, 192, 193}};
  const int64_t tokens = total_length(mixed);
  for (const int64_t heads : {32, 64}) {
    const Indexer whole = {integers(tokens, heads * 128, -1, 1), integers(tokens, heads, -2, 2),
                           integers(tokens, 128, -1, 1)};
    for (const Batch& batch : {mixed, decode}) {
      expect_equal(str(heads, " heads, ", describe(batch)), select(whole, batch, 50, 16, true),
                   reference::select_keys(whole.queries, whole.weights, whole.keys, batch, 50));
    }

    // Keys that hardly differ have scores so close that any change of rounding shows.
    Indexer close = {normal(tokens, heads * 128), normal_f32(tokens, heads),
                     normal(1, 128).pick(Indices(tokens, 0))};
    for (int64_t key = 0; key < tokens; ++key) {
      close.keys(key, 0) = rounded(0x1p-18 * random_.normal(), DType::bf16);
    }
    const Table all = get(select(close, {{75}, {300}, {9}, {200}}, 50, 512, false));
    expect_equal(str(heads, " heads, close scores"), select(close, decode, 50, 4, true),
                 all.pick(reference::query_rows(decode)));
  }
}

TEST_P(AttendingAtFullWidth, SelectsAmongManyKeys) {
  constexpr int kTopK = 2048;
  struct Case {
    int keys, distinct_keys, queries;
  };
  const Case cases[] = {{7000, 1000, 1}, {40000, 1000, 900}, {30000, 2, 1}, {270000, 1000, 1}};
  for (const auto& [keys, distinct_keys, queries] : cases) {
    const Indexer indexer = {integers(queries, 32 * 128, -2, 2), integers(queries, 32, -2, 2),
                             integers(distinct_keys, 128, -2, 2)};
    const Indices rows = indices(keys, distinct_keys);
    const Tensor stored = backend().empty(DType::bf16, {keys, 128});
    backend().gather_rows(put(indexer.keys), put(rows), stored);
    const Tensor selection = poisoned(queries, kTopK, DType::i32);
    backend().select_keys({put(indexer.queries), put_f32(indexer.weights), stored,
                           store({{keys, keys - queries}}, 64, false).layout},
                          selection);
    for (const int query : {0, queries - 1}) {
      const Indices visible(rows.begin(), rows.end() - (queries - 1 - query));
      expect_equal(str("query ", query, " among ", keys, " keys"), selection.row_range(query, 1),
                   best_keys(indexer, query, visible, kTopK));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, AttendingAtFullWidth,
                         ::testing::Values(Target{"cuda", DType::bf16},
                                           Target{"cuda_portable", DType::bf16}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace nybble::kernel_test
