#include <gmock/gmock.h>

#include "engine/scoring.h"
#include "tiny_model.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class AdapterTest : public tiny::ModelTest {
 protected:
  std::vector<float> logprobs(const Adapter* adapter) {
    Random random(5);
    const Example example = Example::from(tiny::random_tokens(random, 40), 1);
    return score(model(), {&example, 1}, {.adapter = adapter}).front();
  }

  /// Loads a saved adapter again after `edit` has changed its list of layers.
  void load_edited(const std::function<void(std::vector<LoraEntry>&)>& edit) {
    tiny::random_adapter(model(), 1).save(folder() / "whole", "tiny");
    std::vector<LoraEntry> entries = AdapterFile(folder() / "whole").entries();
    edit(entries);
    write_adapter(folder() / "edited", "tiny", entries, [&](size_t index) {
      const LoraEntry& entry = entries[index];
      return LoraValues{std::vector<float>(entry.rank * entry.shape.cols),
                        std::vector<float>(entry.shape.rows * entry.rank)};
    });
    Adapter::load(model().adapter_base(), folder() / "edited", false);
  }
};

TEST_P(AdapterTest, ANewAdapterChangesNothing) {
  const Adapter adapter = Adapter::create(model().adapter_base(), {});
  EXPECT_EQ(logprobs(&adapter), logprobs(nullptr));
}

TEST_P(AdapterTest, ScoresTheSameAfterSavingAndLoading) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  adapter.save(folder() / "adapter", "tiny");
  EXPECT_NE(logprobs(&adapter), logprobs(nullptr));
  for (const bool trainable : {false, true}) {
    const Adapter loaded = Adapter::load(model().adapter_base(), folder() / "adapter", trainable);
    EXPECT_EQ(logprobs(&loaded), logprobs(&adapter));
  }
}

TEST_P(AdapterTest, AMissingExpertIsNamed) {
  for (const char* expert : {"0", "3"}) {
    const std::string module = str("model.layers.1.mlp.experts.", expert, ".up_proj");
    const auto drop = [&](std::vector<LoraEntry>& entries) {
      std::erase_if(entries, [&](const LoraEntry& entry) { return entry.module == module; });
    };
    EXPECT_THAT([&] { load_edited(drop); }, ThrowsMessage<Error>(HasSubstr(module)));
  }
}

TEST_P(AdapterTest, ALayerWithNoPlaceIsNamed) {
  const std::string module = "model.layers.1.mlp.experts.9.up_proj";
  const auto add = [&](std::vector<LoraEntry>& entries) {
    entries.push_back({module, {32, 48}, 4, 2});
  };
  EXPECT_THAT([&] { load_edited(add); }, ThrowsMessage<Error>(HasSubstr(module)));
}

TEST_P(AdapterTest, ALayerOfAnotherSizeIsRefused) {
  const auto widen = [](std::vector<LoraEntry>& entries) { entries.front().shape.cols += 16; };
  EXPECT_THAT([&] { load_edited(widen); }, ThrowsMessage<Error>(HasSubstr("another model")));
}

TEST_P(AdapterTest, AnUnknownTargetIsNamed) {
  const auto create = [&] {
    Adapter::create(model().adapter_base(), {.targets = {"mlp", "proj"}});
  };
  EXPECT_THAT(create, ThrowsMessage<Error>(HasSubstr("'proj'")));
}

TEST_P(AdapterTest, BelongsToOneModel) {
  const Model other(folder() / "model", {GetParam().device});
  const Adapter adapter = Adapter::create(other.adapter_base(), {});
  EXPECT_THROW(logprobs(&adapter), Error);
}

INSTANTIATE_TEST_SUITE_P(Models, AdapterTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
