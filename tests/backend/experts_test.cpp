#include <algorithm>
#include <cmath>
#include <set>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

struct Router {
  int64_t experts;
  RouterRule rule;
};

constexpr Router kRouters[] = {
    {256, {.top_k = 8, .sigmoid = true, .normalize = true, .scale = 2.5F}},
    {160, {.top_k = 8, .sigmoid = true, .normalize = true, .groups = 8, .kept_groups = 3}},
    {9, {.top_k = 8, .sigmoid = true, .scale = 0.5F}},
    {9, {.top_k = 2, .sigmoid = true, .normalize = true, .groups = 3, .kept_groups = 1}},
    {128, {.top_k = 8, .normalize = true}},
    {5, {.top_k = 5}},
    {8, {.top_k = 1, .scale = 3}},
};

std::string describe(const Router& router) {
  const RouterRule& rule = router.rule;
  return str(rule.top_k, " of ", router.experts, rule.sigmoid ? ", sigmoid" : ", softmax",
             rule.normalize ? ", normalized, " : ", ", rule.groups, " groups");
}

class Experts : public Kernel {
 protected:
  Routes route(const Table& logits, const Table& bias, const RouterRule& rule) {
    Routes routes = {poisoned(logits.rows, rule.top_k, DType::i32),
                     poisoned(logits.rows, rule.top_k, DType::f32)};
    const Tensor input = put_f32(logits);
    const Tensor biases = bias.cols > 0 ? put_f32(bias) : Tensor();
    run({routes.experts, routes.gates},
        [&](Backend& device) { device.route(input, biases, rule, routes); });
    return routes;
  }

  /// Distinct experts for each token.
  Table choices(int64_t tokens, int64_t experts, int64_t top_k) {
    Table table(tokens, top_k);
    for (int64_t token = 0; token < tokens; ++token) {
      std::copy_n(permutation(experts).begin(), top_k, &table(token, 0));
    }
    return table;
  }
};

TEST_P(Experts, AreChosenByScoreAndAnUnroundedBias) {
  for (const Router& router : kRouters) {
    for (const int64_t tokens : {0, 37}) {
      SCOPED_TRACE(describe(router));
      const Table logits = normal_f32(tokens, router.experts);
      // GLM-5.2's range, in which bf16 has only nine values.
      Table bias(1, router.rule.sigmoid ? router.experts : 0);
      for (double& value : bias.values) {
        value = rounded(6.817 + (7.063 - 6.817) * random_.uniform(), DType::f32);
      }
      const Routes routes = route(logits, bias, router.rule);
      const Table experts = reference::choose_experts(logits, bias, router.rule);
      expect_equal("experts", routes.experts, experts);
      expect_near("gates", routes.gates, reference::gates(logits, router.rule, experts));
    }
  }
}

TEST_P(Experts, ThatTieGoToTheLower) {
  for (const Router& router : kRouters) {
    const Table logits = integers(20, router.experts, 0, 1);
    expect_equal(describe(router), route(logits, {}, router.rule).experts,
                 reference::choose_experts(logits, {}, router.rule));
  }
}

TEST_P(Experts, AreDistinctAndValidForNaN) {
  for (const Router& router : kRouters) {
    SCOPED_TRACE(describe(router));
    Table logits = normal_f32(4, router.experts);
    std::fill_n(&logits(0, 0), router.experts, std::nan(""));
    std::fill_n(&logits(1, 0), router.experts, -HUGE_VAL);
    logits(2, 1) = std::nan("");
    logits(3, 2) = HUGE_VAL;
    const Table experts = get(route(logits, {}, router.rule).experts);
    for (int32_t token = 0; token < 4; ++token) {
      const std::vector<double> row = experts.pick({token}).values;
      const std::set<double> chosen(row.begin(), row.end());
      EXPECT_TRUE(chosen.size() == row.size() && *chosen.begin() >= 0 &&
                  *chosen.rbegin() < router.experts)
          << "token " << token << " chose " << ::testing::PrintToString(row);
    }
  }
}

TEST_P(Experts, PassGradientsToTheRouter) {
  for (const Router& router : kRouters) {
    for (const int64_t tokens : {0, 11}) {
      const Table logits = normal_f32(tokens, router.experts);
      const Table experts = reference::choose_experts(logits, {}, router.rule);
      const Table dgates = normal_f32(tokens, router.rule.top_k);
      const Tensor input = put_f32(logits);
      const Tensor chosen = put(experts, DType::i32);
      const Tensor upstream = put_f32(dgates);
      const Tensor dlogits = poisoned(tokens, router.experts, DType::f32);
      run({dlogits}, [&](Backend& device) {
        device.route_gradient(input, router.rule, chosen, upstream, dlogits);
      });
      expect_near(describe(router), dlogits,
                  reference::route_gradient(logits, router.rule, experts, dgates));
    }
  }
}

TEST_P(Experts, GetTheirRowsInTokenOrder) {
  const std::pair<int64_t, Table> cases[] = {
      {9, Table(0, 2)},         {256, choices(1, 256, 8)}, {160, choices(700, 160, 8)},
      {8, choices(3001, 8, 2)}, {9, Table(1500, 1, 8)},    {1, Table(3, 1)}};
  for (const auto& [count, experts] : cases) {
    SCOPED_TRACE(str(experts.rows, " tokens, ", experts.cols, " of ", count));
    const ExpertOrder order = {poisoned(1, count + 1, DType::i32),
                               poisoned(1, experts.rows * experts.cols, DType::i32),
                               poisoned(experts.rows, experts.cols, DType::i32)};
    run({order.offsets, order.tokens, order.rows},
        [&, input = put(experts, DType::i32)](Backend& device) {
          device.sort_by_expert(input, order);
        });
    const reference::Order expected = reference::sort_by_expert(experts, count);
    expect_equal("offsets", order.offsets, Table::row(expected.offsets));
    expect_equal("tokens", order.tokens, Table::row(expected.tokens));
    expect_equal("rows", order.rows, expected.rows);
  }
}

TEST_P(Experts, AreCombinedByTheirGates) {
  struct Case {
    int64_t tokens, top_k, cols;
  };
  for (const auto [tokens, top_k, cols] :
       {Case{0, 2, 16}, Case{1, 8, 6144}, Case{130, 2, 64}, Case{7, 3, 37}}) {
    const Table x = normal(tokens * top_k, cols);
    const Table rows = reference::sort_by_expert(choices(tokens, 9, top_k), 9).rows;
    const Table gates = normal_f32(tokens, top_k);
    const Table dy = normal(tokens, cols);
    const Tensor input = put(x);
    const Tensor order = put(rows, DType::i32);
    const Tensor y = poisoned(tokens, cols);
    const Tensor plain = poisoned(tokens, cols);
    const Tensor dx = poisoned(x.rows, cols);
    const Tensor dgates = poisoned(tokens, top_k, DType::f32);
    run({y, plain, dx, dgates}, [&, weights = put_f32(gates), upstream = put(dy)](Backend& device) {
      device.combine(input, order, weights, y);
      device.combine(input, order, {}, plain);
      device.combine_gradient(input, order, weights, upstream, dx, dgates);
    });
    const reference::Combination expected = reference::combine(x, rows, gates, dy);
    expect_near("y", y, expected.y);
    expect_near("y without gates", plain,
                reference::combine(x, rows, Table(tokens, top_k, 1), dy).y);
    expect_near("dx", dx, expected.dx);
    expect_near("dgates", dgates, expected.dgates);
  }
}

TEST_P(Experts, DoNotDependOnTheBatch) {
  for (const Router& router : {kRouters[1], kRouters[4]}) {
    const Table logits = normal_f32(100, router.experts);
    expect_batch_invariant(describe(router), 100, [&](const Indices& tokens) {
      return get(route(logits.pick(tokens), {}, router.rule).gates);
    });
  }
  const Tensor x = put(normal(800, 200));
  const Table rows = reference::sort_by_expert(choices(100, 9, 8), 9).rows;
  const Table gates = normal_f32(100, 8);
  expect_batch_invariant("combine", 100, [&](const Indices& tokens) {
    const Tensor y = poisoned(std::ssize(tokens), 200);
    backend().combine(x, put(rows.pick(tokens), DType::i32), put_f32(gates.pick(tokens)), y);
    return get(y);
  });
}

NYBBLE_ON_EVERY_TARGET(Experts);

}  // namespace
}  // namespace nybble::kernel_test
