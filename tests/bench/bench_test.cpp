#include "bench/bench.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "bench/costs.h"
#include "tiny_model.h"

namespace nybble::bench {
namespace {

template <typename T>
T figure(const Row& row, const std::string& name) {
  const auto found = std::ranges::find(row, name, &Figure::name);
  require(found != row.end(), "no figure is called ", name);
  return std::get<T>(found->value);
}

class BenchTest : public testing::TestWithParam<std::string> {};

TEST_P(BenchTest, EveryPartPassesItsChecksInMiniature) {
  if (const auto obstacle = gpu_obstacle(); obstacle && GetParam() == "cuda") {
    GTEST_SKIP() << *obstacle;
  }
  std::map<std::string, int> counts;
  run({}, {.device = {GetParam()}, .miniature = true}, [&](const Row& row) {
    const auto part = figure<std::string>(row, "part");
    ++counts[part];
    EXPECT_TRUE(part == "device" || figure<bool>(row, "correct")) << part;
    for (const Figure& each : row) {
      if (each.name.ends_with("_us") || each.name.ends_with("_ms")) {
        const double time = std::get<double>(each.value);
        EXPECT_TRUE(std::isfinite(time) && time > 0) << part << " " << each.name;
      }
    }
  });
  const std::map<std::string, int> expected{{"device", 1}, {"experts", 2}, {"attention", 2},
                                            {"decode", 6}, {"prefill", 2}, {"train", 6},
                                            {"rl", 2},     {"draft", 2}};
  EXPECT_EQ(counts, expected);
}

TEST_P(BenchTest, OneRankOfEightTakesAStepAlone) {
  if (const auto obstacle = gpu_obstacle(); obstacle && GetParam() == "cuda") {
    GTEST_SKIP() << *obstacle;
  }
  std::vector<Row> rows;
  const Options options{.device = {GetParam()}, .miniature = true, .tokens = {40}, .layers = 5};
  run({"share", "recipe"}, options, [&](const Row& row) { rows.push_back(row); });
  ASSERT_EQ(rows.size(), 3);
  for (const Row& row : {rows[1], rows[2]}) {
    EXPECT_TRUE(figure<bool>(row, "correct"));
    EXPECT_GT(figure<double>(row, "sent_gb"), 0);
  }
  EXPECT_EQ(figure<std::string>(rows[2], "layout"), "--tp 4 --ep 4 --etp 2");
}

INSTANTIATE_TEST_SUITE_P(Devices, BenchTest, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST(Bench, BadOptionsAreNamed) {
  const auto expect_error = [](const char* part, Options options, const char* words) {
    options.device.device = "cpu";
    options.miniature = true;
    EXPECT_THAT([&] { run({part}, options, [](const Row&) {}); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
  };
  expect_error("serve", {}, "unknown benchmark 'serve'");
  expect_error("experts", {.tokens = {0}}, "count of tokens");
  expect_error("decode", {.layers = 1, .dense_layers = 2}, "cannot have 2 dense");
  expect_error("decode", {.also = {"x_proj"}}, "'x_proj' names no linear layer");
  expect_error("train", {.rank = 0}, "positive rank");
}

TEST(Deviation, SeesSmallErrorsAndNans) {
  Deviation close;
  close.add(3, 3);
  close.add(4.1, 4);
  EXPECT_NEAR(worst({close}), 0.02, 1e-9);
  Deviation broken;
  broken.add(std::nan(""), 1);
  EXPECT_GT(worst({broken, close}), 1);
}

/// The reader's defaults are GLM-5's, whose widths GLM-5.2 keeps.
TEST(Slice, IsThePublishedModel) {
  const tiny::Folder folder;
  std::filesystem::create_directories(folder / "glm");
  std::ofstream(folder / "glm/config.json")
      << R"({"model_type": "glm_moe_dsa", "index_topk_freq": 4, "index_skip_topk_offset": 3,
             "rope_theta": 8000000})";
  const ModelConfig published = read_model_config(folder / "glm");
  const Slice whole({.layers = 78, .dense_layers = 3}, {}, false);
  EXPECT_EQ(whole.config.indexer->owners, published.indexer->owners);
  EXPECT_EQ(whole.config.indexer->top_k, published.indexer->top_k);
  EXPECT_EQ(whole.config.mixture.rule.top_k, published.mixture.rule.top_k);
  EXPECT_EQ(whole.config.softmax_scale, published.softmax_scale);
  EXPECT_THAT(whole.config.rope.frequencies,
              testing::Pointwise(testing::FloatNear(1e-6F), published.rope.frequencies));

  int64_t parameters = 0;
  for (const BlockSpec& block : whole.table.blocks) {
    for (const TensorSpec& tensor : block.tensors) {
      parameters += tensor.count * tensor.shape.size();
    }
  }
  EXPECT_EQ(parameters, 743'377'019'904);  // without the multi-token prediction layer
}

TEST(Costs, DecodingReadsEightExpertsAndEveryDenseMatrix) {
  const Slice slice({.layers = 1}, {}, false);
  const double attention = 6144.0 * (2048 + 576 + 128 + 16384) + 2048 * 16384 + 512 * 28672;
  const double expert = 3.0 * 2048 * 6144;
  const double dense = attention + expert + 6144.0 * (256 + 154880);
  const Cost cost = forward_cost(slice, nullptr, {.cached = 99, .tokens = 1});
  EXPECT_NEAR(cost.bytes, 2 * dense + 8 * expert * 0.5625 + 99 * 576 * 2, 1);
  EXPECT_NEAR(cost.flops, 2 * (dense + 8 * expert) + 2 * 100 * 64 * (576 + 512), 1);
}

}  // namespace
}  // namespace nybble::bench
