#include "train/sft.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/codecs.h"
#include "tiny_model.h"
#include "train/gradients.h"

namespace nybble {
namespace {

using SftTest = tiny::ModelTest;

std::vector<Example> some_examples() {
  Random random(11);
  std::vector<Example> examples;
  for (const int length : {2, 9, 40, 70}) {
    examples.push_back(Example::from(tiny::random_tokens(random, length), length / 2));
  }
  return examples;
}

TEST_P(SftTest, RecomputationAndRepetitionGiveTheSameGradientBits) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  const auto gradients = [&](bool recompute) {
    Trainer trainer(model(), &adapter, {.recompute = recompute});
    const double loss = sft_gradients(trainer, some_examples()).loss;
    EXPECT_EQ(loss, sft_loss(trainer, some_examples()));
    return flat_gradients(trainer);
  };
  EXPECT_EQ(gradients(true), gradients(false));
  EXPECT_EQ(gradients(true), gradients(true));
}

TEST_P(SftTest, AFrozenHeadGivesTheSameGradientsWithoutItsLogits) {
  Adapter adapter = Adapter::create(model().adapter_base(), {});
  Trainer trainer(model(), &adapter);
  // Scaling by a power of two commutes with rounding, so the two ways agree exactly.
  const auto loss = [](size_t, TargetScores, TargetGradients gradients) {
    for (size_t token = 0; token < gradients.logprobs.size(); ++token) {
      gradients.logprobs[token] = std::array{-0.25F, 0.0F, 2.0F}[token % 3];
    }
  };
  trainer.compute_gradients(some_examples(), 0.7F, loss, true);
  const std::vector<float> from_logits = flat_gradients(trainer);
  trainer.compute_gradients(some_examples(), 0.7F, loss, false);
  EXPECT_EQ(relative_error(flat_gradients(trainer), from_logits), 0);

  const auto by_entropy = [](size_t, TargetScores, TargetGradients gradients) {
    gradients.entropies[0] = 1;
  };
  EXPECT_THROW(trainer.compute_gradients(some_examples(), 1, by_entropy, false), Error);
}

TEST_P(SftTest, LayersBelowTheAdapterChangeNoGradient) {
  const std::string module = "model.layers.1.self_attn.o_proj";
  const auto gradient = [&](const std::string& target) {
    Adapter adapter = Adapter::create(model().adapter_base(), {.targets = {target}});
    Trainer trainer(model(), &adapter);
    sft_gradients(trainer, some_examples());
    const auto all = adapter.parameters().all();
    const auto b =
        std::ranges::find(all, std::vector{module + ".lora_B.weight"}, &Parameter::names);
    return model().backend().download<float>(trainer.gradients().find(b->value));
  };
  EXPECT_EQ(relative_error(gradient(module), gradient("o_proj")), 0);
}

TEST_P(SftTest, MicroBatchesShareOneDenominator) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Trainer whole(model(), &adapter);
  Trainer pieces(model(), &adapter, {.batch_tokens = 1});
  EXPECT_EQ(sft_gradients(whole, some_examples()).loss,
            sft_gradients(pieces, some_examples()).loss);
  EXPECT_LT(relative_error(flat_gradients(pieces), flat_gradients(whole)), 1e-4);
}

TEST_P(SftTest, AnAdapterLearnsAndLeavesTheBaseAlone) {
  const std::vector<Example> examples = some_examples();
  const auto base = score(model(), examples, {});
  Adapter adapter = Adapter::create(model().adapter_base(), {});
  Trainer trainer(model(), &adapter);
  const double before = sft_loss(trainer, examples);
  for (int step = 0; step < 30; ++step) {
    sft_step(trainer, examples, 5e-3F);
  }
  EXPECT_LT(sft_loss(trainer, examples), before / 4);
  EXPECT_EQ(score(model(), examples, {}), base);
}

TEST_P(SftTest, AWholeModelLearnsAndIsSaved) {
  const std::vector<Example> examples = some_examples();
  Model trainable(folder() / "dense", {.device = GetParam().device, .trainable = true});
  Trainer trainer(trainable, nullptr);
  const double before = sft_loss(trainer, examples);
  for (int step = 0; step < 30; ++step) {
    sft_step(trainer, examples, 5e-3F);
  }
  EXPECT_LT(sft_loss(trainer, examples), before / 4);

  std::filesystem::create_directory(folder() / "saved");
  std::filesystem::copy(folder() / "dense/config.json", folder() / "saved");
  trainable.save(folder() / "saved");
  const Checkpoint saved(folder() / "saved");
  const std::string module = "model.layers.1.mlp.experts.2.down_proj";
  std::vector<float> trained = trainable.parameters().read(trainable.backend(), module + ".weight");
  for (float& value : trained) {
    value = bf16_to_float(float_to_bf16(value));
  }
  EXPECT_EQ(decode_matrix(saved.matrix(module, {48, 32})), trained);
  EXPECT_NE(decode_matrix(Checkpoint(folder() / "dense").matrix(module, {48, 32})), trained);
}

TEST_P(SftTest, AResumedRunTakesTheSameSteps) {
  const std::vector<Example> examples = some_examples();
  Adapter adapter = tiny::random_adapter(model(), 1);
  Trainer trainer(model(), &adapter);
  sft_step(trainer, examples, 1e-2F);
  adapter.save(folder() / "adapter", "tiny");
  trainer.optimizer().save(folder() / "optimizer.safetensors");

  Adapter loaded = Adapter::load(model().adapter_base(), folder() / "adapter", true);
  Trainer resumed(model(), &loaded);
  resumed.optimizer().load(folder() / "optimizer.safetensors");
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(sft_step(resumed, examples, 1e-2F).loss, sft_step(trainer, examples, 1e-2F).loss);
  }

  Adapter other = Adapter::create(model().adapter_base(), {});
  EXPECT_THROW(Trainer(model(), &other).optimizer().load(folder() / "optimizer.safetensors"),
               Error);
}

TEST_P(SftTest, ANonFiniteGradientChangesNothing) {
  const std::vector<Example> examples = some_examples();
  Adapter adapter = tiny::random_adapter(model(), 1);
  Trainer trainer(model(), &adapter);
  const double before = sft_loss(trainer, examples);
  trainer.compute_gradients(examples, 1, [](size_t, TargetScores, TargetGradients gradients) {
    gradients.logprobs[0] = std::nanf("");
  });
  EXPECT_THROW(trainer.update(1e-2F), Error);
  EXPECT_EQ(trainer.optimizer().steps(), 0);
  EXPECT_EQ(sft_loss(trainer, examples), before);
}

TEST_P(SftTest, RefusesWhatCannotBeTrained) {
  EXPECT_THROW(Trainer(model(), nullptr), Error);
  EXPECT_THROW(Model(folder() / "model", {.device = GetParam().device, .trainable = true}), Error);
  Adapter adapter = Adapter::create(model().adapter_base(), {});
  Trainer trainer(model(), &adapter);
  EXPECT_THROW(sft_step(trainer, std::vector<Example>{{.tokens = {1, 2}}}, 1), Error);
}

TEST(FusedHead, LogitsOfAWholeBatchNeverExist) {
  constexpr int64_t kWords = 1 << 17;
  constexpr int kTokens = 2000;
  const tiny::Folder folder;
  std::filesystem::create_directories(folder / "model");
  std::ofstream(folder / "model/config.json")
      << R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 16,
             "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": )"
      << kWords << "}";
  write_random_checkpoint(folder / "model");
  Model model(folder / "model", {{.device = "cpu"}});
  Adapter adapter = Adapter::create(model.adapter_base(), {});
  Trainer trainer(model, &adapter);

  Random random(1);
  const Example example = Example::from(tiny::random_tokens(random, kTokens), 1);
  EXPECT_NEAR(sft_gradients(trainer, {&example, 1}).loss, std::log(kWords), 0.05);
  EXPECT_LT(model.backend().arena().peak_bytes(), kTokens * kWords * size_of(DType::f32) / 2);
}

INSTANTIATE_TEST_SUITE_P(Models, SftTest, testing::ValuesIn(tiny::all_cases()), tiny::case_name);

}  // namespace
}  // namespace nybble
