#include <algorithm>

#include "backend/matrices.h"

namespace nybble::kernel_test {
namespace {

using reference::Form;

constexpr Encoding kEncodings[] = {Encoding::f32, Encoding::f16, Encoding::bf16, Encoding::nvfp4};

const char* name_of(Encoding encoding) {
  constexpr const char* kNames[] = {"f32", "f16", "bf16", "nvfp4"};
  return kNames[static_cast<int>(encoding)];
}

/// The widths of x and y.
std::pair<int64_t, int64_t> widths(Shape weight, const Form& form) {
  const bool split = form.heads.count > 0;
  const int64_t in = split ? form.heads.count * weight.cols : weight.cols;
  const int64_t out = split ? form.heads.count * form.heads.size : weight.rows;
  return form.transposed ? std::pair(out, in) : std::pair(in, out);
}

std::string describe(int64_t tokens, Shape weight, const Form& form) {
  return str(tokens, " tokens, weight ", weight, form.transposed ? ", transposed" : "",
             form.accumulate ? ", accumulating" : "", ", scale ", form.scale, ", offsets ",
             ::testing::PrintToString(form.offsets), ", ", form.heads.count, " heads of ",
             form.heads.size, " from ", form.heads.offset);
}

/// Each expert's row counts, with some experts idle, and with all the rows on one.
const std::vector<Indices> kOffsets = {
    {0, 3, 3, 4, 150, 171}, {0, 0, 0, 0, 0, 37}, {0, 1, 1, 1, 1, 1},
    {0, 1, 2, 4, 7, 11},    {0, 0, 0, 0, 0, 0},
};

class Products : public WithMatrices {
 protected:
  Product product_of(const Form& form) {
    return {form.transposed, form.scale, form.accumulate,
            form.offsets.empty() ? Tensor() : put(form.offsets), form.heads};
  }

  /// Checks both directions.
  void check(const Weight& weight, const std::vector<Table>& values, int64_t tokens, Form form,
             DType output = activations()) {
    for (const bool transposed : {false, true}) {
      form.transposed = transposed;
      SCOPED_TRACE(str(describe(tokens, weight.shape(), form), ", to ", output));
      const auto [x_cols, y_cols] = widths(weight.shape(), form);
      const Table x = normal(tokens, x_cols);
      const Table old = normal(tokens, y_cols, 1, output);
      const Tensor input = put(x);
      const Tensor y = form.accumulate ? put(old, output) : poisoned(tokens, y_cols, output);
      const Product product = product_of(form);
      run({y}, [&](Backend& device) { device.matmul(input, weight, product, y); });
      expect_near("y", y, reference::matmul(x, values, form, old));
    }
  }

  void check_weight_gradient(Shape shape, int64_t tokens, Form form) {
    for (const bool transposed : {false, true}) {
      form.transposed = transposed;
      SCOPED_TRACE(describe(tokens, shape, form));
      const auto [x_cols, y_cols] = widths(shape, form);
      const int64_t matrices = std::max<int64_t>(1, std::ssize(form.offsets) - 1);
      const Table x = normal(tokens, x_cols);
      const Table dy = normal(tokens, y_cols);
      const Table old = normal_f32(matrices * shape.rows, shape.cols);
      const Tensor dw = put_f32(old);
      run({dw},
          [&, input = put(x), upstream = put(dy), product = product_of(form)](Backend& device) {
            device.matmul_weight_gradient(input, upstream, product, dw);
          });
      expect_near("dw", dw, reference::matmul_weight_gradient(x, dy, form, old));
    }
  }

  Table multiply(const Table& x, const Weight& weight, const Form& form) {
    const Tensor y = poisoned(x.rows, widths(weight.shape(), form).second, DType::f32);
    backend().matmul(put(x), weight, product_of(form), y);
    return get(y);
  }
};

TEST_P(Products, MatchInEveryEncodingAndShape) {
  const Shape shapes[] = {{1, 1},   {7, 13},    {8, 64},   {64, 8},   {16, 16},   {37, 48},
                          {96, 96}, {290, 304}, {64, 576}, {131, 67}, {320, 192}, {72, 200}};
  for (const Encoding encoding : kEncodings) {
    SCOPED_TRACE(name_of(encoding));
    for (const Shape shape : shapes) {
      if (encoding == Encoding::nvfp4 && shape.cols % 16 != 0) {
        continue;
      }
      const Matrices matrices = make({encoding}, shape);
      const auto weight = backend().load_weight(matrices.stored);
      EXPECT_EQ(weight->shape(), shape);
      for (const int64_t tokens : {0, 1, 3, 23}) {
        check(*weight, matrices.values, tokens + (shape.size() == 1 ? 8 : 0), {});
      }
    }
  }
}

TEST_P(Products, ScaleAccumulateAndWriteF32) {
  const std::pair<Encoding, Shape> cases[] = {{Encoding::bf16, {75, 80}},
                                              {Encoding::bf16, {72, 80}},
                                              {Encoding::nvfp4, {75, 80}},
                                              {Encoding::nvfp4, {64, 128}}};
  for (const auto& [encoding, shape] : cases) {
    SCOPED_TRACE(name_of(encoding));
    const Matrices matrices = make({encoding}, shape);
    const auto weight = backend().load_weight(matrices.stored);
    for (const int64_t tokens : {2, 301}) {
      check(*weight, matrices.values, tokens, {.scale = -0.3F});
      check(*weight, matrices.values, tokens, {.scale = 1.7F, .accumulate = true});
      check(*weight, matrices.values, tokens, {}, DType::f32);
      check(*weight, matrices.values, tokens, {.scale = 0.6F, .accumulate = true}, DType::f32);
    }
  }
}

TEST_P(Products, GiveEachExpertItsRowsAndItsOwnEncodingAndScale) {
  const std::vector<Encoding> mixes[] = {
      std::vector(5, Encoding::nvfp4),
      std::vector(5, Encoding::bf16),
      {Encoding::nvfp4, Encoding::f32, Encoding::f16, Encoding::nvfp4, Encoding::bf16}};
  for (const std::vector<Encoding>& mix : mixes) {
    SCOPED_TRACE(str("experts in ", name_of(mix[0]), ", ", name_of(mix[1]), ", ..."));
    for (const Shape shape : {Shape{64, 128}, Shape{41, 48}}) {
      const Matrices matrices = make(mix, shape);
      const auto weight = backend().load_weight(matrices.stored);
      EXPECT_EQ(weight->matrices(), 5);
      for (const Indices& offsets : kOffsets) {
        check(*weight, matrices.values, offsets.back(), {.offsets = offsets});
      }
      check(*weight, matrices.values, 171,
            {.scale = 2, .accumulate = true, .offsets = kOffsets[0]});
    }
  }
}

TEST_P(Products, SplitAWeightAmongHeads) {
  for (const Encoding encoding : kEncodings) {
    SCOPED_TRACE(name_of(encoding));
    for (const int64_t cols : {encoding == Encoding::nvfp4 ? 48 : 8, 64}) {
      const Matrices matrices = make({encoding}, {3 * 80, cols});
      const auto weight = backend().load_weight(matrices.stored);
      for (const int64_t tokens : {0, 1, 19}) {
        check(*weight, matrices.values, tokens, {.heads = {3, 80, 0, 16}});
        check(*weight, matrices.values, tokens,
              {.scale = 0.5F, .accumulate = true, .heads = {3, 80, 16, 64}});
      }
    }
  }
}

TEST_P(Products, SplitTilesAmongHeads) {
  for (const Encoding encoding : {Encoding::bf16, Encoding::nvfp4}) {
    SCOPED_TRACE(name_of(encoding));
    const Matrices matrices = make({encoding}, {3 * 192, 128});
    const auto weight = backend().load_weight(matrices.stored);
    for (const HeadSplit heads : {HeadSplit{3, 192, 0, 64}, {3, 192, 64, 128}, {3, 192, 16, 80}}) {
      check(*weight, matrices.values, 70, {.scale = 0.5F, .heads = heads});
    }
  }
}

TEST_P(Products, TakeAGlobalScaleOfZero) {
  Matrices matrices = make({Encoding::nvfp4}, {64, 64});
  matrices.add_nvfp4(integers(64, 64, 0, 15), integers(64, 4, 48, 80), 0);
  check(*backend().load_weight(matrices.stored), matrices.values, 9, {.offsets = {0, 4, 9}});
}

TEST_P(Products, DecodeEveryCodeAtEveryScale) {
  // Row s holds every code four times, with scales s and 126 - s in turn.
  Table codes(127, 64);
  Table scales(127, 4);
  for (int row = 0; row < 127; ++row) {
    for (int col = 0; col < 64; ++col) {
      codes(row, col) = (row + col) % 16;
      scales(row, col / 16) = col / 16 % 2 == 0 ? row : 126 - row;
    }
  }
  Indices rows = consecutive(0, 127);
  rows.push_back(0);  // makes whole tiles
  Matrices matrices;
  matrices.add_nvfp4(codes.pick(rows), scales.pick(rows), 1);
  const auto weight = backend().load_weight(matrices.stored);
  const auto experts = backend().load_weight(std::vector(2, matrices.stored[0]));

  // Unit vectors read the weight out: in one batch, and in the small ones of other kernels.
  const auto read_out = [&](Form form, std::string_view name) {
    const auto [x_cols, y_cols] = widths(weight->shape(), form);
    Table identity(x_cols, x_cols);
    for (int64_t i = 0; i < x_cols; ++i) {
      identity(i, i) = 1;
    }
    const Table expected =
        reference::matmul(identity, matrices.values, form, Table(x_cols, y_cols));
    for (const int32_t batch : {static_cast<int32_t>(x_cols), 16, 4, 1}) {
      form.offsets = name == "experts" ? Indices{0, batch / 2, batch} : Indices();
      for (int64_t first = 0; first < x_cols; first += batch) {
        const Indices units = consecutive(first, batch);
        const Tensor x = put(identity.pick(units));
        const Tensor y = poisoned(batch, y_cols);
        if (name == "projections") {
          backend().project({.sums = {{{{x, weight.get()}}, y}}, .transposed = form.transposed});
        } else {
          backend().matmul(x, name == "experts" ? *experts : *weight, product_of(form), y);
        }
        expect_equal(str(name, ", ", describe(batch, weight->shape(), form), ", from ", first), y,
                     expected.pick(units));
      }
    }
  };
  for (const bool transposed : {false, true}) {
    read_out({.transposed = transposed}, "plain");
    read_out({.transposed = transposed}, "experts");
    read_out({.transposed = transposed}, "projections");
    read_out({.transposed = transposed, .heads = {.count = 2, .stride = 64, .size = 64}}, "heads");
  }
  const Tensor embedded = poisoned(128, 64);
  backend().embed(*weight, put(consecutive(0, 128)), embedded);
  expect_equal("embedded rows", embedded, matrices.values[0]);
}

TEST_P(Products, KeepNvfp4PackedAndOutliveTheirSource) {
  Matrices matrices = make({Encoding::nvfp4, Encoding::nvfp4}, {256, 512});
  const auto weight = backend().load_weight(matrices.stored);
  matrices.stored.clear();
  const int64_t packed = 2 * 256 * 512 * 9 / 16;
  EXPECT_GE(weight->bytes(), packed);
  EXPECT_LE(weight->bytes(), packed * 103 / 100);
  check(*weight, matrices.values, 5, {.offsets = {0, 1, 5}});
}

TEST_P(Products, SeeChangesThroughAView) {
  for (const Shape shape : {Shape{8, 64}, Shape{64, 8}, Shape{5, 19}}) {
    const Tensor stacked = poisoned(5 * shape.rows, shape.cols);
    const auto weight = backend().view_weight(stacked, 5);
    EXPECT_EQ(weight->shape(), shape);
    for (int change = 0; change < 2; ++change) {
      const Table all = normal(stacked.rows(), shape.cols);
      backend().convert(put(all), stacked);
      std::vector<Table> values(5);
      for (int e = 0; e < 5; ++e) {
        values[e] = all.pick(consecutive(e * shape.rows, shape.rows));
      }
      check(*weight, values, 171, {.offsets = kOffsets[0]});
    }
  }
}

TEST_P(Products, DoNotDependOnTheBatch) {
  for (const Encoding encoding : kEncodings) {
    const Matrices matrices = make({encoding}, {192, 1056});
    const auto weight = backend().load_weight(matrices.stored);
    for (const Form& form : {Form{}, Form{.transposed = true}, Form{.heads = {2, 96, 32, 64}},
                             Form{.transposed = true, .heads = {2, 96, 32, 64}}}) {
      const Table x = normal(160, widths(weight->shape(), form).first);
      expect_batch_invariant(
          str(name_of(encoding), ", ", describe(160, weight->shape(), form)), 160,
          [&](const Indices& rows) { return multiply(x.pick(rows), *weight, form); });
    }
  }
}

TEST_P(Products, DoNotDependOnOtherExpertsRows) {
  const Matrices matrices = make(std::vector(5, Encoding::nvfp4), {160, 544});
  const auto weight = backend().load_weight(matrices.stored);
  for (const bool transposed : {false, true}) {
    Form form = {.transposed = transposed, .offsets = kOffsets[0]};
    const Table x = normal(171, widths(weight->shape(), form).first);
    const Table whole = multiply(x, *weight, form);
    form.offsets = {0, 1, 1, 1, 3, 4};
    const Indices rows = {2, 77, 149, 170};
    expect_same_bits(describe(4, weight->shape(), form), multiply(x.pick(rows), *weight, form),
                     whole.pick(rows));
  }
}

TEST_P(Products, AddWeightGradients) {
  for (const Shape shape : {Shape{7, 13}, Shape{8, 64}, Shape{128, 8}, Shape{150, 270}}) {
    for (const int64_t tokens : {0, 1, 133}) {
      check_weight_gradient(shape, tokens, {.scale = 0.7F});
    }
  }
  check_weight_gradient({16, 96}, 2500, {});
  for (const Indices& offsets : kOffsets) {
    check_weight_gradient({8, 48}, offsets.back(), {.scale = 2, .offsets = offsets});
    check_weight_gradient({41, 5}, offsets.back(), {.offsets = offsets});
  }
  check_weight_gradient({3 * 80, 8}, 70, {.heads = {3, 80, 0, 16}});
  check_weight_gradient({3 * 80, 48}, 70, {.scale = -1, .heads = {3, 80, 16, 64}});
}

TEST_P(Products, EmbedFromEveryEncoding) {
  for (const Encoding encoding : kEncodings) {
    const int64_t cols = encoding == Encoding::nvfp4 ? 304 : 77;
    const Matrices matrices = make({encoding}, {53, cols});
    const auto table = backend().load_weight(matrices.stored);
    for (const Indices& ids : {Indices{}, Indices{52, 0, 52}, indices(200, 53)}) {
      const Tensor y = poisoned(std::ssize(ids), cols);
      run({y}, [&, tokens = put(ids)](Backend& device) { device.embed(*table, tokens, y); });
      expect_near(name_of(encoding), y, matrices.values[0].pick(ids), 0x1p-23);
    }
  }
}

TEST_P(Products, AddEmbeddingGradientsOfRepeatedIds) {
  for (const Indices& ids : {Indices{}, Indices(300, 52), indices(700, 53)}) {
    const Table dy = normal(std::ssize(ids), 77);
    const Table old = normal_f32(53, 77);
    const Tensor dtable = put_f32(old);
    run({dtable}, [&, upstream = put(dy), tokens = put(ids)](Backend& device) {
      device.embed_gradient(upstream, tokens, dtable);
    });
    expect_near(str("dtable of ", ids.size(), " ids"), dtable, reference::add_rows(dy, ids, old));
  }
}

NYBBLE_ON_EVERY_TARGET(Products);

}  // namespace
}  // namespace nybble::kernel_test
