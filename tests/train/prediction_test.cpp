#include "train/prediction.h"

#include "compress/prediction_output.h"
#include "tiny_model.h"

namespace nybble::tiny {
namespace {

using PredictionTest = ModelTest;

TEST_P(PredictionTest, LearnsWithAnAdapterOnTheTrunkAndIsWrittenInBf16) {
  Random random(3);
  const std::vector<Example> examples{Example::from(random_tokens(random, 30), 5),
                                      Example::from(random_tokens(random, 3), 1),
                                      Example::from(random_tokens(random, 17), 1)};
  const Adapter adapter = random_adapter(model(), 2);
  PredictionTrainer trainer(model(), {.adapter = &adapter, .depth = 2, .batch_tokens = 29});
  std::vector<SftMetrics> steps;
  write_with_prediction_layer(model(), trainer.parameters(), folder() / "out", [&] {
    while (steps.size() < 12) {
      steps.push_back(trainer.step(examples, 1e-2F));
    }
  });
  EXPECT_EQ(steps.front().tokens, (25 + 1 + 15) + (25 + 0 + 14));
  EXPECT_LT(steps.back().loss, steps.front().loss / 2);

  EXPECT_NE(score_predictions(trainer.layer(), examples, {}),
            score_predictions(trainer.layer(), examples, {&adapter}));

  const Model written(folder() / "out", {GetParam().device});
  const std::unique_ptr<Checkpoint> stored = open_prediction_layer(written);
  ASSERT_NE(stored, nullptr);
  for (const Parameter& parameter : trainer.parameters().all()) {
    for (const std::string& name : parameter.names) {
      std::vector<float> rounded = trainer.parameters().read(model().backend(), name);
      for (float& value : rounded) {
        value = bf16_to_float(float_to_bf16(value));
      }
      EXPECT_EQ(stored->find(name)->floats(), rounded) << name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Models, PredictionTest, testing::ValuesIn(all_cases()), case_name);

}  // namespace
}  // namespace nybble::tiny
