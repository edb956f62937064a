// Shared factors, the optimizer's storage, and gradients that are not finite.

#include "train/trainer.h"

#include <gmock/gmock.h>

#include <cmath>

#include "tiny_model.h"
#include "train/gradients.h"
#include "train/sft.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using TrainerTest = tiny::ModelTest;

std::vector<Example> examples() {
  Random random(4);
  return {Example::from(tiny::random_tokens(random, 30), 3),
          Example::from(tiny::random_tokens(random, 17), 1)};
}

TEST_P(TrainerTest, ASharedFactorsGradientIsTheSumOfTheExperts) {
  Adapter shared = tiny::random_adapter(model(), 1, {.rank = 8, .shared_outer = true});
  shared.save(folder() / "shared", "base");
  Adapter loaded = Adapter::load(model().adapter_base(), folder() / "shared", true);
  EXPECT_EQ(loaded.parameters().count(), shared.parameters().count());

  // The same values, with a factor for each expert.
  const AdapterFile file(folder() / "shared");
  std::vector<LoraEntry> entries = file.entries();
  for (LoraEntry& entry : entries) {
    entry.shared_a = entry.shared_b = false;
  }
  write_adapter(folder() / "apart", "base", entries, [&](size_t i) { return file.read(i); });
  Adapter apart = Adapter::load(model().adapter_base(), folder() / "apart", true);
  EXPECT_GT(apart.parameters().count(), shared.parameters().count());
  EXPECT_EQ(score(model(), examples(), {&loaded}), score(model(), examples(), {&apart}));

  Trainer together(model(), &loaded);
  Trainer each(model(), &apart);
  sft_gradients(together, examples());
  sft_gradients(each, examples());
  for (size_t index = 0; index < loaded.parameters().all().size(); ++index) {
    const auto gradient_in = [&](const Trainer& trainer) {
      const Tensor& value = trainer.parameters().all()[index].value;
      return model().backend().download<float>(trainer.gradients().find(value));
    };
    const std::vector<float> actual = gradient_in(together);
    const std::vector<float> parts = gradient_in(each);
    std::vector<float> sum(actual.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      sum[i % sum.size()] += parts[i];
    }
    EXPECT_LT(relative_error(actual, sum), 1e-5) << loaded.parameters().all()[index].names[0];
  }
  const double before = sft_step(together, examples(), 1e-3F).loss;
  EXPECT_LT(sft_loss(together, examples()), before);
}

TEST_P(TrainerTest, LeanMomentsTrainAlikeAndResumeToTheSameBits) {
  const auto final_loss = [&](MomentStorage moments, bool interrupted) {
    Adapter adapter = Adapter::create(model().adapter_base(), {.rank = 4});
    const TrainerOptions options{.optimizer = {.moments = moments}};
    auto trainer = std::make_unique<Trainer>(model(), &adapter, options);
    for (int step = 0; step < 6; ++step) {
      if (interrupted && step == 3) {
        trainer->optimizer().save(folder() / "state");
        trainer = std::make_unique<Trainer>(model(), &adapter, options);
        trainer->optimizer().load(folder() / "state");
      }
      sft_step(*trainer, examples(), 1e-3F);
    }
    return sft_loss(*trainer, examples());
  };
  const double plain = final_loss(MomentStorage::f32, false);
  const double narrow = final_loss(MomentStorage::bf16, false);
  EXPECT_EQ(final_loss(MomentStorage::host, true), plain);
  EXPECT_EQ(final_loss(MomentStorage::bf16, true), narrow);
  EXPECT_NEAR(narrow, plain, 0.02 * plain);
}

TEST_P(TrainerTest, AVarianceInBf16DecaysAsItShould) {
  constexpr int kSize = 4096;
  constexpr int kSteps = 200;
  Backend& backend = model().backend();
  AdamUpdate update{.master = backend.upload(std::vector(kSize, 1.0F)),
                    .gradient = backend.upload(std::vector(kSize, 0.0F)),
                    .mean = backend.empty(DType::bf16, {1, kSize}),
                    .variance = backend.empty(DType::bf16, {1, kSize}),
                    .beta2 = 0.999F,
                    .epsilon = 1};
  backend.zero(update.mean);
  backend.convert(update.master, update.variance);
  for (update.rounding_seed = 0; update.rounding_seed < kSteps; ++update.rounding_seed) {
    backend.adamw(update);
  }
  backend.convert(update.variance, update.gradient);
  double mean = 0;
  for (const float variance : backend.download<float>(update.gradient)) {
    mean += variance / kSize;
  }
  EXPECT_NEAR(mean, std::pow(0.999, kSteps), 0.002);
}

TEST_P(TrainerTest, AGradientThatIsNotFiniteSkipsTheStepAndIsTraced) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Trainer trainer(model(), &adapter, {.skip_non_finite = true});
  const double loss = sft_loss(trainer, examples());
  const auto fault_with_slope = [&](float slope) {
    trainer.compute_gradients(examples(), 1, [&](size_t, TargetScores, TargetGradients gradients) {
      gradients.logprobs[0] = slope;
    });
    EXPECT_FALSE(std::isfinite(trainer.update(1)));
    return trainer.fault();
  };
  EXPECT_THAT(fault_with_slope(NAN), HasSubstr("the loss's derivatives for sequence"));
  EXPECT_THAT(fault_with_slope(1e30F), HasSubstr("in the backward pass, at or above lm_head"));
  EXPECT_EQ(trainer.optimizer().steps(), 0);
  EXPECT_EQ(sft_loss(trainer, examples()), loss);
  sft_step(trainer, examples(), 1e-3F);
  EXPECT_EQ(trainer.fault(), "");

  const std::string name = "model.layers.0.mlp.up_proj.lora_B.weight";
  std::vector<float> values = adapter.parameters().read(model().backend(), name);
  values[0] = NAN;
  adapter.parameters().write(model().backend(), name, values);
  EXPECT_THAT(fault_with_slope(1), HasSubstr("after the input of model.layers.0.mlp.up_proj and "
                                             "before that of model.layers.0.mlp.down_proj"));
  Trainer strict(model(), &adapter);
  EXPECT_THROW(sft_step(strict, examples(), 1e-3F), Error);
}

INSTANTIATE_TEST_SUITE_P(Models, TrainerTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
