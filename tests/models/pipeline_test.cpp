#include "models/pipeline.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"

namespace nybble {
namespace {

/// As in GLM-5.2: three layers with indexers of their own, and then one in every four.
ModelConfig sharing_indexers() {
  ModelConfig config;
  config.layers = 78;
  config.indexer.emplace();
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    config.indexer->owners.push_back(layer < 3 || layer % 4 == 2);
  }
  return config;
}

TEST(Pipeline, StagesCoverTheLayersAndBeginAtIndexers) {
  const ModelConfig config = sharing_indexers();
  for (int stages = 1; stages <= 21; ++stages) {
    const std::vector<Interval> cuts = cut_into_stages(config, stages);
    ASSERT_EQ(std::ssize(cuts), stages);
    int64_t next = 0;
    for (const Interval& cut : cuts) {
      EXPECT_EQ(cut.begin, next);
      EXPECT_TRUE(config.indexer->owners[cut.begin]);
      EXPECT_GT(cut.count, 0);
      EXPECT_LT(cut.count, ceil_div(config.layers, stages) + 4);
      next = cut.end();
    }
    EXPECT_EQ(next, config.layers);
  }
}

TEST(Pipeline, TooManyStagesAreRefusedWithTheMost) {
  EXPECT_THAT([] { cut_into_stages(sharing_indexers(), 22); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("One that can is --pp-size 21")));
}

}  // namespace
}  // namespace nybble
