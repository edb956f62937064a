#include "compress/pass_team.h"

#include <nlohmann/json.hpp>

#include "compress/comparison.h"
#include "compress/data_calibrator.h"
#include "compress/prune_saliency.h"
#include "thread_ranks.h"
#include "tiny_model.h"

namespace nybble {
namespace {

const DeviceOptions kExact{"cpu", DType::f32};

class PassTeamTest : public testing::Test {
 protected:
  PassTeamTest() {
    tiny::write_model(folder_ / "model", tiny::kGlm, true);
    Random random(5);
    for (const int length : {40, 3, 25, 60, 31}) {
      sequences_.push_back(tiny::random_tokens(random, length));
    }
  }

  static void lead(int ranks, const std::function<void(const ModelOptions&)>& work) {
    const auto run = [&](const Communicator& world) {
      world.rank() == 0 ? work({.device = kExact, .ranks = world}) : assist_pass(world);
    };
    run_ranks(ranks, run, kExact);
  }

  ExpertStatistics measure(int ranks, const std::string& work, const OnProgress& on_progress = {}) {
    ExpertStatistics found;
    lead(ranks, [&](const ModelOptions& model) {
      found = measure_experts(folder_ / "model", sequences_, true,
                              {model, folder_ / work, "job", 64, on_progress});
    });
    return found;
  }

  tiny::Folder folder_;
  std::vector<std::vector<Token>> sequences_;
};

TEST_F(PassTeamTest, SaliencyIsOneRanksWithIdleRanksAndAfterAnInterruption) {
  const ExpertStatistics expected = measure(1, "one");
  const auto interrupt = [](int64_t done, int64_t total) { require(done < total, "interrupted"); };
  EXPECT_THROW(measure(2, "two", interrupt), Error);
  for (const ExpertStatistics& found : {measure(2, "two"), measure(8, "eight")}) {
    ASSERT_EQ(found.layers.size(), 3);
    for (const auto& [layer, statistics] : expected.layers) {
      EXPECT_EQ(found.layers.at(layer).tokens, statistics.tokens);
      for (size_t expert = 0; expert < statistics.saliency.size(); ++expert) {
        EXPECT_NEAR(found.layers.at(layer).saliency[expert], statistics.saliency[expert], 1e-12);
      }
    }
  }
}

TEST_F(PassTeamTest, QuantizationSeesEveryRanksInputs) {
  const auto quantize = [&](int ranks, const std::string& out, size_t sequences) {
    Json report;
    lead(ranks, [&](const ModelOptions& model) {
      const auto calibrator = calibrate_on(
          {sequences_.begin(), sequences_.begin() + static_cast<int>(sequences)}, {.model = model});
      report = Json::parse(quantize_checkpoint(
          folder_ / "model", folder_ / out,
          {.also = {"o_proj", "lm_head"}, .calibrator = calibrator.get(), .threads = 1}));
    });
    return report.at("inputs");
  };
  EXPECT_EQ(quantize(3, "three", 5), quantize(1, "one", 5));

  // Sums in another order tip a few codes, where rank 0's sequences alone would change many.
  quantize(1, "part", 2);
  const auto distance = [&](const std::string& other) {
    return compare_checkpoints(folder_ / "one", folder_ / other, sequences_, {{kExact}}).kl;
  };
  EXPECT_LT(distance("three"), 0.1 * distance("part"));
}

}  // namespace
}  // namespace nybble
