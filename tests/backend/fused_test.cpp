#include <algorithm>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

Table columns(const Table& x, int64_t begin, int64_t width) {
  Table part(x.rows, width);
  for (int64_t row = 0; row < x.rows; ++row) {
    std::copy_n(&x(row, begin), width, &part(row, 0));
  }
  return part;
}

/// The same values in rows of `cols`.
Table reshaped(Table x, int64_t cols) {
  x.rows = std::ssize(x.values) / cols;
  x.cols = cols;
  return x;
}

class Fused : public Kernel {
 protected:
  /// Joins the strips into their own rows, and into some of a larger tensor's.
  void check_join(const Strip& left, const Strip& right, const Table& first, const Table& second) {
    const int64_t count = first.rows;
    const int64_t cols = left.width + right.width;
    Indices rows = permutation(count + 3);
    rows.resize(count);
    Table expected = normal(count + 3, cols);
    const Tensor y = poisoned(count, cols);
    const Tensor scattered = put(expected);
    run({y, scattered}, [&, targets = put(rows)](Backend& device) {
      device.join_strips(left, right, {}, y);
      device.join_strips(left, right, targets, scattered);
    });
    const Table joined = get(y);
    expect_near("left", put(columns(joined, 0, left.width)), first);
    if (right.width > 0) {
      expect_near("right", put(columns(joined, left.width, right.width)), second);
    }
    for (int64_t row = 0; row < count; ++row) {
      std::copy_n(&joined(row, 0), cols, &expected(rows[row], 0));
    }
    expect_equal("scattered", scattered, expected);
  }
};

TEST_P(Fused, StripsAreNormedRotatedAndJoined) {
  struct Case {
    int64_t tokens, heads, plain, rotary, rotated;
  };
  for (const Case c : {Case{0, 1, 16, 16, 16}, Case{1, 1, 512, 64, 64}, Case{37, 5, 192, 64, 64},
                       Case{9, 1, 16, 128, 64}, Case{6, 3, 301, 23, 10}}) {
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(str(c.tokens, " tokens, ", c.plain, " and ", c.rotary, ", variant ", variant));
      const Table x = normal(c.tokens * c.heads, c.plain + c.rotary);
      const Table gain = normal_f32(1, c.plain);
      const Table angles = normal_f32(c.tokens, c.rotated);
      const Rotation rotation{c.rotary, 0, variant % 2 == 1, variant >= 2};
      const Strip plain{.x = put(x), .width = c.plain};
      const Strip normed{.x = plain.x, .width = c.plain, .gain = put_f32(gain), .epsilon = 0.01F};
      const Strip rotated{.x = plain.x,
                          .begin = c.plain,
                          .width = c.rotary,
                          .angles = put_f32(angles),
                          .interleaved = rotation.interleaved,
                          .inverse = rotation.inverse};

      const Table left = columns(x, 0, c.plain);
      const Table heads = reshaped(columns(x, c.plain, c.rotary), c.heads * c.rotary);
      const Table turned = reshaped(reference::rope(heads, angles, rotation), c.rotary);
      check_join(normed, rotated, reference::rms_norm(left, gain, 0.01F), turned);
      check_join(rotated, plain, turned, left);
      check_join(plain, {}, left, {});
      check_join(rotated, {}, turned, {});
    }
  }
}

TEST_P(Fused, StripsDoNotDependOnTheBatch) {
  const Table x = normal(150, 576);
  const Table angles = normal_f32(150, 64);
  const Tensor gain = put_f32(normal_f32(1, 512));
  expect_batch_invariant("join_strips", x.rows, [&](const Indices& rows) {
    const Tensor input = put(x.pick(rows));
    const Tensor y = poisoned(input.rows(), input.cols());
    backend().join_strips(
        {.x = input, .width = 512, .gain = gain, .epsilon = 1e-5F},
        {.x = input, .begin = 512, .width = 64, .angles = put_f32(angles.pick(rows))}, {}, y);
    return get(y);
  });
}

TEST_P(Fused, ASumIsNormedWithTheBitsOfTwoCalls) {
  for (const auto [rows, cols] : {Shape{0, 16}, Shape{70, 37}, Shape{3, 6144}, Shape{2, 20001}}) {
    const Tensor a = put(normal(rows, cols));
    const Tensor b = put(normal(rows, cols));
    const Table gain = normal_f32(1, cols);
    const Tensor gains = put_f32(gain);
    const Tensor sums[] = {poisoned(rows, cols), poisoned(rows, cols)};
    const Tensor ys[] = {poisoned(rows, cols), poisoned(rows, cols)};
    run({sums[0], ys[0], sums[1], ys[1]}, [&](Backend& device) {
      device.add_rms_norm(a, b, gains, 0.01F, sums[0], ys[0]);
      device.add(a, b, sums[1]);
      device.rms_norm(sums[1], gains, 0.01F, ys[1]);
    });
    expect_same_bits("sum", get(sums[0]), get(sums[1]));
    expect_same_bits("y", get(ys[0]), get(ys[1]));
    expect_near("y", ys[0], reference::rms_norm(get(sums[1]), gain, 0.01F));
  }
}

TEST_P(Fused, RoutesAreSorted) {
  const RouterRule rule{.top_k = 8, .sigmoid = true, .normalize = true};
  for (const auto [tokens, experts] :
       {Shape{0, 16}, Shape{1, 256}, Shape{5, 9}, Shape{8, 256}, Shape{9, 256}, Shape{2, 3000}}) {
    SCOPED_TRACE(str(tokens, " tokens, ", experts, " experts"));
    const Table logits = normal_f32(tokens, experts);
    const Table bias = normal_f32(1, experts, 0.1);
    const Routes routes{poisoned(tokens, 8, DType::i32), poisoned(tokens, 8, DType::f32)};
    const ExpertOrder order{poisoned(1, experts + 1, DType::i32),
                            poisoned(1, tokens * 8, DType::i32), poisoned(tokens, 8, DType::i32)};
    run({routes.experts, routes.gates, order.offsets, order.tokens, order.rows},
        [&, input = put_f32(logits), biases = put_f32(bias)](Backend& device) {
          device.route_and_sort(input, biases, rule, routes, order);
        });
    const Table chosen = reference::choose_experts(logits, bias, rule);
    const reference::Order expected = reference::sort_by_expert(chosen, experts);
    expect_equal("experts", routes.experts, chosen);
    expect_near("gates", routes.gates, reference::gates(logits, rule, chosen));
    expect_equal("offsets", order.offsets, Table::row(expected.offsets));
    expect_equal("tokens", order.tokens, Table::row(expected.tokens));
    expect_equal("rows", order.rows, expected.rows);
  }
}

TEST_P(Fused, AMixtureIsAddedToWithTheBitsOfSeveralCalls) {
  for (const auto [top_k, cols] : {Shape{8, 6144}, Shape{11, 37}}) {
    constexpr int64_t kTokens = 3;
    const Table outputs = normal(kTokens * top_k, cols);
    const Table choices = reshaped(Table::row(permutation(outputs.rows)), top_k);
    const Table weights = normal_f32(kTokens, top_k);
    const Tensor x = put(outputs);
    const Tensor rows = put(choices, DType::i32);
    const Tensor gates = put_f32(weights);
    const Tensor first = put(normal(kTokens, cols));
    const Tensor second = put(normal(kTokens, cols));
    for (const Addends& addends : {Addends{first, second}, Addends{{}, second}}) {
      const Tensor y = poisoned(kTokens, cols);
      const Tensor expected = poisoned(kTokens, cols);
      run({y}, [&](Backend& device) { device.combine_and_add(x, rows, gates, addends, y); });
      backend().combine(x, rows, gates, expected);
      expect_near("mixture", expected,
                  reference::combine(outputs, choices, weights, Table(kTokens, cols)).y);
      if (addends.first) {
        backend().add(expected, first, expected);
      }
      backend().add(expected, second, expected);
      expect_same_bits("y", get(y), get(expected));
    }
  }
}

TEST_P(Fused, ARepeatedPassSeesNewValuesAndKeepsItsOwnMemory) {
  Backend& device = backend();
  const Arena arena = device.arena();
  const Tensor input = poisoned(3, 1000, DType::f32);
  const int64_t live = arena.live_bytes();
  int calls = 0;
  Backend::Pass times_four = device.repeatable([&] {
    ++calls;
    device.empty(DType::f32, {100, 1000});
    arena.trim();  // as an arena does when it is short of memory
    const Tensor twice = device.empty_like(input);
    Tensor result = device.empty_like(input);
    device.add(input, input, twice);
    device.add(twice, twice, result);
    return result;
  });
  for (int round = 0; round < 8; ++round) {
    Table values = integers(3, 1000, -99, 99);
    device.convert(put_f32(values), input);
    const Tensor bystander = device.empty_like(input);
    device.zero(bystander);
    const Tensor result = times_four();
    for (double& value : values.values) {
      value *= 4;
    }
    expect_equal("result", result, values);
    expect_equal("bystander", bystander, Table(3, 1000));
  }
  EXPECT_EQ(calls, on_gpu() ? 4 : 8);
  times_four = {};
  EXPECT_EQ(arena.live_bytes(), live);
}

TEST_P(Fused, AFailedPassLeavesTheDeviceUsable) {
  Backend& device = backend();
  const Tensor x = put_f32(Table(1, 8, 1));
  int calls = 0;
  const Backend::Pass pass = device.repeatable([&] {
    Tensor y = device.empty_like(x);
    device.add(x, x, y);
    require(++calls != 4, "interrupted");  // on a GPU, during the capture
    return y;
  });
  int failures = 0;
  for (int round = 0; round < 8; ++round) {
    try {
      expect_equal("result", pass(), Table(1, 8, 2));
    } catch (const Error&) {
      ++failures;
    }
  }
  EXPECT_EQ(failures, 1);
}

NYBBLE_ON_EVERY_TARGET(Fused);

}  // namespace
}  // namespace nybble::kernel_test
