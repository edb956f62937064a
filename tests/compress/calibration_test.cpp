#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "compress/comparison.h"
#include "compress/data_calibrator.h"
#include "compress/rounded_inputs.h"
#include "engine/engine.h"
#include "engine/scoring.h"
#include "format/scratch.h"
#include "tiny_model.h"

namespace nybble {
namespace {

using Sequences = std::vector<std::vector<Token>>;

/// Of few different tokens, so that a random model's inputs have a structure to learn.
Sequences narrow_text(int count, uint64_t seed) {
  Random random(seed);
  Sequences sequences(count, std::vector<Token>(40));
  for (std::vector<Token>& sequence : sequences) {
    std::ranges::generate(sequence, [&] { return random.between(0, 9); });
  }
  return sequences;
}

std::vector<Example> as_examples(const Sequences& sequences) {
  std::vector<Example> examples;
  for (const std::vector<Token>& sequence : sequences) {
    examples.push_back(Example::from(sequence, 1));
  }
  return examples;
}

class CalibrationTest : public tiny::ModelTest {
 protected:
  /// Every layer that can be is quantized.
  Json quantize(const std::string& out, const Sequences& sequences,
                const OnProgress& on_progress = {}, int64_t shard_bytes = 1'000'000) const {
    const auto calibrator = calibrate_on(
        sequences, {.model = {GetParam().device}, .batch_tokens = 200, .on_progress = on_progress});
    const bool glm = GetParam().settings == tiny::kGlm;
    return Json::parse(quantize_checkpoint(
        folder() / "dense", folder() / out,
        {.recipe = Recipe::all,
         .also = glm ? std::vector<std::string>{"indexer", "lm_head"} : std::vector<std::string>(),
         .calibrator = sequences.empty() ? nullptr : calibrator.get(),
         .threads = 1,
         .shards = {.shard_bytes = shard_bytes}}));
  }

  DivergenceSummary compare(const std::string& name, const Sequences& sequences) const {
    return compare_checkpoints(folder() / "dense", folder() / name, sequences,
                               {.model = {GetParam().device}, .batch_tokens = 200});
  }

  std::map<std::string, std::string> bytes_of(const std::string& name) const {
    const Checkpoint checkpoint(folder() / name);
    std::map<std::string, std::string> tensors;
    for (const auto& [key, tensor] : checkpoint.tensors()) {
      tensors[key].assign(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
    }
    return tensors;
  }
};

TEST_P(CalibrationTest, DataLowersTheDivergenceOnOtherSequences) {
  quantize("plain", {});
  quantize("calibrated", narrow_text(24, 1));
  const Sequences unseen = narrow_text(16, 2);
  const DivergenceSummary calibrated = compare("calibrated", unseen);
  EXPECT_LT(calibrated.kl, 0.85 * compare("plain", unseen).kl);

  const ModelOptions options = {GetParam().device};
  const Model reference(folder() / "dense", options);
  const Model candidate(folder() / "calibrated", options);
  const DivergenceSummary resident =
      summarize(divergences({&reference}, {&candidate}, as_examples(unseen)));
  EXPECT_EQ(calibrated.tokens, resident.tokens);
  EXPECT_DOUBLE_EQ(calibrated.kl, resident.kl);
}

TEST_P(CalibrationTest, ExpertsThatNoTokenReachesGetTheirLayersScales) {
  const Json report = quantize("calibrated", {{3}});
  EXPECT_EQ(report["input_scales"]["estimated"], 0);
  const Checkpoint checkpoint(folder() / "calibrated");
  int stacks = 0;
  for (const Json& input : report["inputs"]) {
    std::string module = input["module"];
    if (const size_t star = module.find('*'); star != std::string::npos) {
      const int64_t experts = model().config().mixture.experts;
      EXPECT_EQ(input["unreached"], experts - 2);
      for (int64_t expert = 0; expert < experts; ++expert) {
        const std::string own = std::string(module).replace(star, 1, str(expert));
        EXPECT_EQ(checkpoint.input_scale(own), input["limit"].get<float>() / 2688) << own;
      }
      ++stacks;
    }
  }
  EXPECT_GE(stacks, 2);
  const Model rounding(folder() / "calibrated", with_rounded_inputs({GetParam().device}));
  for (const std::vector<float>& row : score(rounding, as_examples(narrow_text(4, 2)), {})) {
    EXPECT_THAT(row, testing::Each(testing::AllOf(testing::Lt(0), testing::Gt(-30))));
  }
}

TEST_P(CalibrationTest, OneExpertsMissingInputScaleIsNamedWhereItIsNeeded) {
  const std::string name = "model.layers.1.mlp.experts.3.down_proj.input_scale";
  const std::vector<Example> examples = as_examples(narrow_text(1, 2));
  const auto expected = score(model(), examples, {});
  scratch::edit_tensors(folder() / "model",
                        [&](scratch::Blobs& blobs) { ASSERT_EQ(blobs.erase(name), 1); });
  EXPECT_ERROR(Model(folder() / "model", with_rounded_inputs({GetParam().device})), name);
  EXPECT_EQ(score(Model(folder() / "model", {GetParam().device}), examples, {}), expected);
}

TEST_P(CalibrationTest, AnInterruptedRunRepeatsNoLayerAndWritesTheSameBytes) {
  const Sequences sequences = narrow_text(10, 1);
  const Json whole = quantize("whole", sequences);
  for (const int64_t shard_bytes : {3'000, 1'000'000}) {
    const std::string out = str("resumed-", shard_bytes);
    const int64_t last_layer = (model().config().layers - 1) * 400;
    const auto stop = [&](int64_t done, int64_t /*total*/) { require(done <= last_layer, "stop"); };
    EXPECT_THROW(quantize(out, sequences, stop, shard_bytes), Error);
    std::vector<int64_t> told;
    const auto record = [&](int64_t done, int64_t /*total*/) { told.push_back(done); };
    const Json resumed = quantize(out, sequences, record, shard_bytes);
    EXPECT_EQ(told.front(), last_layer + 200);
    EXPECT_TRUE(bytes_of(out) == bytes_of("whole"));
    EXPECT_EQ(resumed["inputs"], whole["inputs"]);
    EXPECT_EQ(resumed["relative_error"], whole["relative_error"]);
  }
}

TEST_P(CalibrationTest, WithRoundedInputsTheSamplerAndTheScorerAgreeAndNothingSaturates) {
  quantize("calibrated", narrow_text(4, 1));
  const Model rounding(folder() / "calibrated", with_rounded_inputs({GetParam().device}));
  const std::vector<Request> requests = {{.prompt = narrow_text(1, 2)[0], .max_tokens = 8}};
  const Completion completion = Engine(rounding).generate(requests, nullptr)[0];
  std::vector<Token> tokens = requests[0].prompt;
  tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
  const std::vector<Example> examples = {Example::from(tokens, 40)};
  EXPECT_EQ(score(rounding, examples, {})[0], completion.logprobs);
  const Model plain(folder() / "calibrated", {GetParam().device});
  EXPECT_NE(score(plain, examples, {})[0], completion.logprobs);

  EXPECT_TRUE(saturation_of(plain).empty());
  const std::vector<Saturation> layers = saturation_of(rounding);
  ASSERT_FALSE(layers.empty());
  for (const Saturation& layer : layers) {
    EXPECT_GT(layer.blocks, 0) << layer.module;
    EXPECT_EQ(layer.saturated, 0) << layer.module;
  }
}

INSTANTIATE_TEST_SUITE_P(Models, CalibrationTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
