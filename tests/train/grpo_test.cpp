#include "train/grpo.h"

#include <algorithm>
#include <cmath>

#include "engine/engine.h"
#include "tiny_model.h"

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

TEST_P(GrpoTest, TheTrainerGivesTheSamplersBitsAfterEveryUpdate) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  for (const int64_t batch_tokens : {1, 4096}) {
    Trainer trainer(model(), &adapter, {.batch_tokens = batch_tokens});
    for (int step = 0; step < 3; ++step) {
      const std::vector<Group> groups = play(engine, adapter, {.temperature = 0.6F, .top_p = 0.8F});
      const GrpoOptions options{.temperature = 0.6F,
                                .loss = {.clip_low = 1e-12, .clip_high = 1e-12}};
      PolicyBatch batch(trainer, groups, options);
      const GrpoMetrics first = batch.step(1e-3F);
      EXPECT_EQ(first.logprob_gap, 0);
      EXPECT_EQ(first.clipped, 0);
      EXPECT_GT(batch.gradients().clipped, 0.3);
      EXPECT_GT(PolicyBatch(trainer, groups, options).gradients().logprob_gap, 0.01);
    }
  }
}

TEST_P(GrpoTest, AConversationIsOneSequenceWithTheSamplersBits) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  Trainer trainer(model(), &adapter);
  std::vector<Group> groups = play(engine, adapter, {});
  Episode& episode = groups[0][0];
  for (int turn = 0; turn < 2; ++turn) {
    Request next{.prompt = trajectories_of(episode).back().example.tokens, .max_tokens = 3};
    next.prompt.insert(next.prompt.end(), {7, 8});
    episode.turns.push_back({next.prompt, engine.generate({&next, 1}, &adapter).front()});
  }
  ASSERT_EQ(trajectories_of(episode).size(), 1);
  EXPECT_EQ(trajectories_of(episode)[0].example.targets.size(),
            episode.turns[0].completion.tokens.size() + 6);
  episode.turns.push_back(groups[1][0].turns[0]);
  EXPECT_EQ(trajectories_of(episode).size(), 2);
  EXPECT_EQ(grpo_step(trainer, groups, 1e-3F, {}).logprob_gap, 0);
}

TEST_P(GrpoTest, TheTermsSharesShowWhichOnePulls) {
  Adapter adapter = tiny::random_adapter(model(), 1);
  Engine engine(model());
  Trainer trainer(model(), &adapter);
  const std::vector<Group> groups = play(engine, adapter, {});
  EXPECT_EQ(PolicyBatch(trainer, groups, {}).gradients().policy_share, 1);
  EXPECT_GT(PolicyBatch(trainer, groups, {.loss = {.kl = 100}}).gradients().kl_share, 0.9);
  EXPECT_GT(PolicyBatch(trainer, groups, {.loss = {.entropy = 9}}).gradients().entropy_share, 0.9);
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
