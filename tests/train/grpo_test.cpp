#include "train/grpo.h"

#include <algorithm>
#include <cmath>

#include "tiny_model.h"
#include "train/gradients.h"

namespace nybble {
namespace {

class GrpoTest : public tiny::ModelTest {
 protected:
  /// Two groups of 16 one-turn episodes, rewarded for even tokens.
  std::vector<Group> play(Engine& engine, const Adapter& adapter, SamplingOptions sampling) {
    Random prompts(2);
    std::vector<Group> groups;
    for (const int length : {5, 20}) {
      std::vector<Request> requests(16, {tiny::random_tokens(prompts, length)});
      for (Request& request : requests) {
        sampling.seed = seeds_.bits();
        request.sampling = sampling;
        request.max_tokens = seeds_.between(1, 6);
      }
      Group& group = groups.emplace_back();
      for (const Completion& completion : engine.generate(requests, &adapter)) {
        const auto even =
            std::ranges::count_if(completion.tokens, [](Token t) { return t % 2 == 0; });
        group.push_back(
            {{{requests[0].prompt, completion}},
             static_cast<double>(even) / static_cast<double>(completion.tokens.size())});
      }
    }
    return groups;
  }

 private:
  Random seeds_{9};
};

/// The formula of grpo.h, episode by episode, with derivatives by central differences.
double plain_gradients(Trainer& trainer, const std::vector<Group>& groups,
                       const GrpoOptions& options) {
  std::vector<Example> examples;
  std::vector<const Completion*> sampled;
  std::vector<double> advantages;
  for (const Group& group : groups) {
    const auto size = static_cast<double>(group.size());
    double mean = 0;
    double squares = 0;
    for (const Episode& episode : group) {
      mean += episode.reward / size;
      squares += episode.reward * episode.reward;
    }
    const double deviation = std::sqrt((squares - size * mean * mean) / (size - 1));
    for (const Episode& episode : group) {
      const Turn& turn = episode.turns.front();
      std::vector<Token> tokens = turn.prompt;
      tokens.insert(tokens.end(), turn.completion.tokens.begin(), turn.completion.tokens.end());
      examples.push_back(Example::from(tokens, std::ssize(turn.prompt)));
      sampled.push_back(&turn.completion);
      advantages.push_back((episode.reward - mean) / (deviation + 1e-4));
    }
  }
  const auto reference = score(trainer.model(), examples, {nullptr, options.temperature});

  double total = 0;
  const auto loss = [&](size_t index, TargetScores scores, TargetGradients gradients) {
    const double share = 1 / static_cast<double>(examples.size() * scores.logprobs.size());
    for (size_t token = 0; token < scores.logprobs.size(); ++token) {
      const auto term = [&](double p, double entropy) {
        const double ratio = std::exp(p - sampled[index]->logprobs[token]);
        const double clipped = std::clamp<double>(ratio, 1 - options.clip, 1 + options.clip);
        const double q = reference[index][token];
        return share * (-std::min(ratio * advantages[index], clipped * advantages[index]) +
                        options.kl * (std::exp(q - p) - (q - p) - 1) - options.entropy * entropy);
      };
      const double p = scores.logprobs[token];
      const double h = scores.entropies[token];
      constexpr double kStep = 1e-6;
      total += term(p, h);
      gradients.logprobs[token] =
          static_cast<float>((term(p + kStep, h) - term(p - kStep, h)) / (2 * kStep));
      gradients.entropies[token] = static_cast<float>(term(p, h + 1) - term(p, h));
    }
  };
  trainer.compute_gradients(examples, options.temperature, loss, options.entropy != 0);
  return total;
}

TEST_P(GrpoTest, TheTrainerGivesTheSamplersBitsAfterEveryUpdate) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  for (const int64_t batch_tokens : {1, 4096}) {
    Trainer trainer(model(), &adapter, {.batch_tokens = batch_tokens});
    for (int step = 0; step < 3; ++step) {
      const std::vector<Group> groups = play(engine, adapter, {.temperature = 0.6F, .top_p = 0.8F});
      EXPECT_EQ(grpo_step(trainer, groups, 1e-3F, {.temperature = 0.6F}).logprob_gap, 0);
      EXPECT_GT(grpo_gradients(trainer, groups, {.temperature = 0.6F}).logprob_gap, 0.01);
    }
  }
}

TEST_P(GrpoTest, MatchesThePlainFormulaWithClippingKlAndEntropy) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  Trainer trainer(model(), &adapter);
  std::vector<Group> groups = play(engine, adapter, {.temperature = 0.7F, .top_k = 2});
  groups[0][1].turns = groups[0][0].turns;  // one turn, with advantages of both signs
  groups[0][0].reward = 2;
  groups[0][1].reward = -1;
  const GrpoOptions options{.temperature = 0.7F, .kl = 0.05F, .entropy = 0.02F};
  grpo_step(trainer, groups, 3e-3F, options);  // the episodes are now stale, and some are clipped

  const GrpoMetrics metrics = grpo_gradients(trainer, groups, options);
  const std::vector<float> actual = flat_gradients(trainer);
  EXPECT_GT(metrics.logprob_gap, 0.3);
  EXPECT_NEAR(metrics.loss, plain_gradients(trainer, groups, options), 1e-6);
  // Merged turns round their summed gradient once, and the plain ones round each term.
  const double rounding = GetParam().device.activations == DType::f32 ? 1e-4 : 0x1p-6;
  EXPECT_LT(relative_error(actual, flat_gradients(trainer)), rounding);
}

TEST_P(GrpoTest, RaisesTheReward) {
  Adapter adapter = Adapter::create(model().adapter_base(), {.targets = {"all-linear", "lm_head"}});
  Engine engine(model());
  Trainer trainer(model(), &adapter);
  std::vector<double> rewards(40);
  for (double& reward : rewards) {
    reward = grpo_step(trainer, play(engine, adapter, {}), 5e-3F, {}).reward;
  }
  EXPECT_LT(rewards.front(), 0.7);
  EXPECT_GT(rewards.back(), 0.9);
}

TEST_P(GrpoTest, EqualRewardsAreCountedAndTeachNothing) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  Trainer trainer(model(), &adapter);
  std::vector<Group> groups = play(engine, adapter, {});
  for (Group& group : groups) {
    for (Episode& episode : group) {
      episode.reward = 0.1;
    }
  }
  const GrpoMetrics metrics = grpo_step(trainer, groups, 1e-2F, {});
  EXPECT_EQ(metrics.flat_groups, 2);
  EXPECT_EQ(metrics.gradient_norm, 0);
  EXPECT_EQ(metrics.loss, 0);

  groups[1][3].reward = std::nan("");
  EXPECT_THROW(grpo_step(trainer, groups, 1e-2F, {}), Error);
}

INSTANTIATE_TEST_SUITE_P(Models, GrpoTest, testing::ValuesIn(tiny::all_cases()), tiny::case_name);

}  // namespace
}  // namespace nybble
