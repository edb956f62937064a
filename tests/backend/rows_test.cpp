#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

constexpr Shape kShapes[] = {{0, 16}, {1, 3}, {5, 16}, {3, 37}, {310, 100}, {2, 6144}};

class Rows : public Kernel {};

TEST_P(Rows, ZeroOnlyTheirView) {
  Table table = normal(9, 7);
  const Tensor tensor = put(table);
  backend().zero(tensor.row_range(3, 2));
  backend().zero(tensor.row_range(8, 0));
  backend().synchronize();
  std::fill_n(&table(3, 0), 14, 0.0);
  expect_equal("tensor", tensor, table);
}

TEST_P(Rows, ComeFromADeviceThatDescribesItself) {
  EXPECT_EQ(backend().device(), on_gpu() ? "cuda" : "cpu");
  EXPECT_TRUE(backend().description().starts_with(backend().device()));
  EXPECT_TRUE(backend().supports(activations()));
  EXPECT_FALSE(backend().supports(DType::i32));
  EXPECT_GT(backend().free_bytes(), 0);
}

TEST_P(Rows, ConvertToTheNearestValue) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  std::vector<Table> tables = {
      Table::row<double>({1 + 0x1p-8, 1 + 0x3p-8, -1 - 0x1p-8 - 0x1p-23, 2 - 0x1p-23, 0, kInfinity,
                          -kInfinity, std::bit_cast<float>(0x7FFFFFFFU)})};
  for (const Shape shape : kShapes) {
    tables.push_back(normal_f32(shape.rows, shape.cols));
  }
  for (const Table& x : tables) {
    Table expected = x;
    for (double& value : expected.values) {
      value = rounded(value, activations());
    }
    const Tensor narrow = poisoned(x.rows, x.cols);
    const Tensor copy = poisoned(x.rows, x.cols);
    const Tensor wide = poisoned(x.rows, x.cols, DType::f32);
    run({narrow, copy, wide}, [&, input = put_f32(x)](Backend& device) {
      device.convert(input, narrow);
      device.convert(narrow, copy);
      device.convert(copy, wide);
    });
    expect_equal("narrowed", narrow, expected);
    expect_equal("copied and widened", wide, expected);
  }
}

TEST_P(Rows, CopyColumns) {
  struct Copy {
    int64_t rows, from, width, to;
  };
  for (const auto copy :
       {Copy{0, 0, 8, 0}, Copy{4, 3, 5, 1}, Copy{400, 16, 32, 8}, Copy{2, 7, 0, 7}}) {
    const Table x = normal(copy.rows, 48);
    Table expected = normal(copy.rows, 40);
    const Tensor y = put(expected);
    run({y}, [&, input = put(x)](Backend& device) {
      device.copy_columns(input, copy.from, copy.width, y, copy.to);
    });
    for (int64_t row = 0; row < copy.rows; ++row) {
      std::copy_n(&x(row, copy.from), copy.width, &expected(row, copy.to));
    }
    expect_equal(str(copy.width, " columns from ", copy.from, " to ", copy.to), y, expected);
  }
}

TEST_P(Rows, GatherAndScatter) {
  for (const DType dtype : {activations(), DType::f32}) {
    for (const auto [count, cols] : kShapes) {
      Table table = normal(count + 3, cols, 1, dtype);
      const Indices from = indices(count, table.rows);
      Indices to = permutation(table.rows);
      to.resize(count);
      const Tensor all = put(table, dtype);
      const Tensor some = poisoned(count, cols, dtype);
      run({all, some}, [&, sources = put(from), targets = put(to)](Backend& device) {
        device.gather_rows(all, sources, some);
        device.scatter_rows(some, targets, all);
      });
      const Table gathered = table.pick(from);
      for (int64_t i = 0; i < count; ++i) {
        std::copy_n(&gathered(i, 0), cols, &table(to[i], 0));
      }
      expect_equal(str("gathered ", dtype), some, gathered);
      expect_equal(str("scattered ", dtype), all, table);
    }
  }
}

TEST_P(Rows, AddAlsoInPlace) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (const auto [rows, cols] : kShapes) {
      const Table a = normal(rows, cols, 1, dtype);
      const Table b = normal(rows, cols, 1, dtype);
      const Tensor first = put(a, dtype);
      const Tensor y = poisoned(rows, cols, dtype);
      run({y, first}, [&, second = put(b, dtype)](Backend& device) {
        device.add(first, second, y);
        device.add(first, second, first);
      });
      const Table expected = reference::add_rows(a, consecutive(0, rows), b);
      expect_near(str("sum in ", dtype), y, expected, 0x1p-24);
      expect_same_bits("sum in place", get(first), get(y));
    }
  }
}

TEST_P(Rows, AddABiasAndSumItsGradient) {
  for (const auto [rows, cols] : kShapes) {
    const Table x = normal(rows, cols);
    const Table bias = normal_f32(1, cols);
    const Tensor input = put(x);
    const Tensor y = poisoned(rows, cols);
    const Tensor dbias = put_f32(bias);
    run({y, input, dbias}, [&, row = put_f32(bias)](Backend& device) {
      device.bias_gradient(input, dbias);
      device.add_bias(input, row, y);
      device.add_bias(input, row, input);
    });
    const Indices zeros(rows, 0);
    expect_near("y", y, reference::add_rows(bias.pick(zeros), consecutive(0, rows), x), 0x1p-24);
    expect_same_bits("y in place", get(input), get(y));
    expect_near("dbias", dbias, reference::add_rows(x, zeros, bias));
  }
}

TEST_P(Rows, Normalize) {
  constexpr float kEpsilon = 1e-2F;  // large enough to show
  for (const auto [rows, cols] : kShapes) {
    Table x = normal(rows, cols, 0.5);
    for (double& value : x.values) {
      value = rounded(value + 0.25, activations());
    }
    const Table gain = normal_f32(1, cols);
    const Table bias = normal_f32(1, cols);
    const Table dy = normal(rows, cols);
    const Tensor input = put(x);
    const Tensor gains = put_f32(gain);
    const Tensor rms = poisoned(rows, cols);
    const Tensor layer = poisoned(rows, cols);
    const Tensor dx = poisoned(rows, cols);
    const Tensor dx_alone = poisoned(rows, cols);
    const Tensor dgain = put_f32(bias);
    run({rms, layer, dx, dx_alone, dgain},
        [&, biases = put_f32(bias), upstream = put(dy)](Backend& device) {
          device.rms_norm(input, gains, kEpsilon, rms);
          device.layer_norm(input, gains, biases, kEpsilon, layer);
          device.rms_norm_gradient(input, gains, kEpsilon, upstream, dx, dgain);
          device.rms_norm_gradient(input, gains, kEpsilon, upstream, dx_alone, {});
        });
    const auto gradients = reference::rms_norm_gradient(x, gain, kEpsilon, dy, bias);
    expect_near("rms_norm", rms, reference::rms_norm(x, gain, kEpsilon));
    expect_near("layer_norm", layer, reference::layer_norm(x, gain, bias, kEpsilon));
    expect_near("dx", dx, gradients.dx);
    expect_near("dx without dgain", dx_alone, gradients.dx);
    expect_near("dgain", dgain, gradients.dgain);
  }
}

TEST_P(Rows, ApplySwiglu) {
  const auto check = [&](const Table& gate) {
    const Table up = normal(gate.rows, gate.cols);
    const Table dy = normal(gate.rows, gate.cols);
    const Tensor y = poisoned(gate.rows, gate.cols);
    const Tensor dgate = poisoned(gate.rows, gate.cols);
    const Tensor dup = poisoned(gate.rows, gate.cols);
    run({y, dgate, dup},
        [&, gates = put(gate), ups = put(up), upstream = put(dy)](Backend& device) {
          device.swiglu(gates, ups, y);
          device.swiglu_gradient(gates, ups, upstream, dgate, dup);
        });
    const reference::Swiglu expected = reference::swiglu(gate, up, dy);
    expect_near("y", y, expected.y);
    expect_near("dgate", dgate, expected.dgate);
    expect_near("dup", dup, expected.dup);
  };
  for (const auto [rows, cols] : kShapes) {
    check(normal(rows, cols, 3));
  }
  check(Table::row<double>({-512, -100, -88, -20, 0, 20, 88, 100, 512}));
}

TEST_P(Rows, MakeAnglesAtFarPositions) {
  Table frequencies(1, 13);
  for (int i = 0; i < 13; ++i) {
    frequencies(0, i) = rounded(std::pow(1e6, -i / 13.0), DType::f32);
  }
  for (const Indices& positions : {Indices{}, Indices{0, 1, 4095, 1048575}, indices(99, 5000000)}) {
    const Tensor angles = poisoned(std::ssize(positions), 26, DType::f32);
    run({angles}, [&, at = put(positions), rates = put_f32(frequencies)](Backend& device) {
      device.rope_angles(at, rates, 1.25F, angles);
    });
    expect_near("angles", angles, reference::rope_angles(positions, frequencies, 1.25), 0x1p-21);
  }
}

TEST_P(Rows, Rotate) {
  struct Layout {
    int64_t tokens, heads, head_dim, offset, rotated;
  };
  for (const Layout layout :
       {Layout{0, 1, 16, 0, 16}, Layout{70, 9, 64, 0, 64}, Layout{5, 4, 48, 32, 16},
        Layout{3, 2, 128, 0, 64}, Layout{4, 3, 29, 3, 22}}) {
    for (const int variant : {0, 1, 2, 3}) {
      const Rotation rotation = {layout.head_dim, layout.offset, variant % 2 == 1, variant >= 2};
      const Table x = normal(layout.tokens, layout.heads * layout.head_dim);
      const Table angles = normal_f32(layout.tokens, layout.rotated);
      const Tensor y = poisoned(x.rows, x.cols);
      run({y}, [&, input = put(x), table = put_f32(angles)](Backend& device) {
        device.rope(input, table, rotation, y);
      });
      expect_near(str("head_dim ", layout.head_dim, ", interleaved ", rotation.interleaved,
                      ", inverse ", rotation.inverse),
                  y, reference::rope(x, angles, rotation));
    }
  }
}

TEST_P(Rows, DoNotDependOnTheBatch) {
  for (const int64_t cols : {38, 1024}) {
    const Table x = normal(150, cols);
    const Table other = normal(150, cols);
    const Table angles = normal_f32(150, 16);
    const Tensor gain = put_f32(normal_f32(1, cols));
    const auto check = [&](const char* what, const auto& call) {
      expect_batch_invariant(what, x.rows, [&](const Indices& rows) {
        const Tensor y = poisoned(std::ssize(rows), cols);
        call(put(x.pick(rows)), rows, y);
        return get(y);
      });
    };
    check("rms_norm", [&](const Tensor& input, const Indices& /*rows*/, const Tensor& y) {
      backend().rms_norm(input, gain, 1e-5F, y);
    });
    check("rms_norm_gradient", [&](const Tensor& input, const Indices& rows, const Tensor& y) {
      backend().rms_norm_gradient(input, gain, 1e-5F, put(other.pick(rows)), y, {});
    });
    check("layer_norm", [&](const Tensor& input, const Indices& /*rows*/, const Tensor& y) {
      backend().layer_norm(input, gain, gain, 1e-5F, y);
    });
    check("swiglu", [&](const Tensor& input, const Indices& rows, const Tensor& y) {
      backend().swiglu(input, put(other.pick(rows)), y);
    });
    check("rope", [&](const Tensor& input, const Indices& rows, const Tensor& y) {
      backend().rope(input, put_f32(angles.pick(rows)), {.head_dim = cols / 2}, y);
    });
  }
}

TEST_P(Rows, SumSquares) {
  for (const int64_t count : {0, 1, 37, 300001}) {
    const Table x = normal_f32(1, count);
    const Tensor sum = poisoned(1, 1, DType::f32);
    run({sum}, [&, input = put_f32(x)](Backend& device) { device.sum_squares(input, sum); });
    Table expected(1, 1);
    for (const double value : x.values) {
      expected(0, 0) += value * value;
    }
    expect_near(str("sum of ", count), sum, expected);
  }
}

TEST_P(Rows, TakeAdamSteps) {
  for (const auto [rows, cols] : kShapes) {
    reference::AdamState state = {normal_f32(rows, cols, 0.1), Table(rows, cols),
                                  Table(rows, cols)};
    AdamUpdate update = {.master = put_f32(state.master),
                         .mean = put_f32(state.mean),
                         .variance = put_f32(state.variance),
                         .gradient_scale = 0.5F,
                         .learning_rate = 0.05F,
                         .beta1 = 0.9F,
                         .beta2 = 0.99F,
                         .epsilon = 1e-3F,
                         .weight_decay = 0.1F};
    for (int step = 1; step <= 3; ++step) {
      const Table gradient = normal_f32(rows, cols, 0.01);
      update.gradient = put_f32(gradient);
      update.rounded = step == 3 ? poisoned(rows, cols, DType::bf16) : Tensor();
      update.mean_correction = static_cast<float>(1 - std::pow(0.9, step));
      update.variance_correction = static_cast<float>(1 - std::pow(0.99, step));
      run({update.master, update.mean, update.variance, update.rounded},
          [&](Backend& device) { device.adamw(update); });
      state = reference::adamw(state, gradient, update);
    }
    expect_near("master", update.master, state.master);
    expect_near("mean", update.mean, state.mean);
    expect_near("variance", update.variance, state.variance);
    expect_near("rounded", update.rounded, get(update.master), 0);
  }
}

NYBBLE_ON_EVERY_TARGET(Rows);

}  // namespace
}  // namespace nybble::kernel_test
