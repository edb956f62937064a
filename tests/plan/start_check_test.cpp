#include "plan/start_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tiny_model.h"

namespace nybble::plan {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kGB = 1'000'000'000;

/// Of Llama 3 8B's shape: 16 GB of weights, which are not there.
class StartCheckTest : public testing::Test {
 protected:
  StartCheckTest() : outline_(written()) {}

  Start sft(int64_t rank, int64_t length) const {
    return {.job = {.adapter = new_adapter_form(outline_.table(), {.rank = rank}),
                    .reply_tokens = length},
            .wishes = {.layout = {}, .sequences = 8, .batch_tokens = 4096}};
  }

  std::string check(const Start& start, int64_t device_gb, int64_t host_gb = 200) const {
    return check_start(outline_, start, {true, false, device_gb * kGB, host_gb * kGB});
  }

  const Outline& outline() const { return outline_; }

 private:
  std::filesystem::path written() const {
    std::filesystem::create_directories(root_ / "model");
    std::ofstream(root_ / "model" / "config.json") << R"({"model_type": "llama",
      "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
      "max_position_embeddings": 131072})";
    return root_ / "model";
  }

  tiny::Folder root_;
  Outline outline_;
};

TEST_F(StartCheckTest, CountsThePublishedParameters) {
  EXPECT_EQ(outline().checkpoint_bytes(), 2 * 8'030'261'248);
}

TEST_F(StartCheckTest, IsSilentAboutAJobThatFits) {
  EXPECT_EQ(check(sft(16, 2048), 24), "");
  EXPECT_EQ(check(sft(16, 2048), 16), "") << "the weights stream by default";
}

TEST_F(StartCheckTest, RefusesAnAdapterThatCannotFitAndItsAdvicePasses) {
  Start start = sft(256, 2048);
  EXPECT_THAT(
      [&] { check(start, 24); },
      ThrowsMessage<Error>(AllOf(HasSubstr("weights 16.1 GB"), HasSubstr("optimizer 8.1 GB"),
                                 HasSubstr("24.0 GB are free"), HasSubstr("--offload"))));
  const Hardware hardware = hardware_named("RTX4090");
  const plan::Setup advised = best_setup(outline(), start.job, hardware, {}, false).setup;
  start.wishes.offload = advised.offload;
  start.wishes.batch_tokens = advised.batch_tokens;
  EXPECT_EQ(check_start(outline(), start, {true, false, hardware.usable_bytes, 200 * kGB}), "");
}

TEST_F(StartCheckTest, CountsTheHostToo) {
  Start start = sft(256, 2048);
  start.wishes.offload = {.gradients = true, .optimizer = true};
  EXPECT_THAT([&] { check(start, 24, 8); }, ThrowsMessage<Error>(HasSubstr("of host memory")));
}

TEST_F(StartCheckTest, OnlyWarnsOfALengthThatTheDataMayNeverReach) {
  Start start = sft(16, 131072);
  EXPECT_THAT(check(start, 24), HasSubstr("With sequences of 131072 tokens"));
  start.certain_tokens = 131072;
  EXPECT_THAT([&] { check(start, 24); }, ThrowsMessage<Error>(HasSubstr("activations")));
}

TEST_F(StartCheckTest, LeavesMappedWeightsOutOnTheCpu) {
  EXPECT_EQ(check_start(outline(), sft(1, 16), {false, true, 4 * kGB, 4 * kGB}), "");
}

TEST_F(StartCheckTest, RefusesToScoreARowThatLeavesTheWeightsNoRoom) {
  Start start{.job = {.kind = JobKind::score, .reply_tokens = 131072}, .wishes = {.layout = {}}};
  start.certain_tokens = 131072;
  EXPECT_EQ(check(start, 40), "");
  EXPECT_THAT([&] { check(start, 20); }, ThrowsMessage<Error>(HasSubstr("Lower --weight-memory")));
  start.wishes.weight_memory = 4 * kGB;
  EXPECT_EQ(check(start, 20), "");
  start.wishes.weight_memory = kGB;
  EXPECT_THAT([&] { check(start, 20); }, ThrowsMessage<Error>(HasSubstr("give at least")));
}

TEST_F(StartCheckTest, RefusesAServersCache) {
  const Start start{.job = {.kind = JobKind::serve, .prompt_tokens = 1, .reply_tokens = 1},
                    .wishes = {.layout = {}, .cache_tokens = 1'000'000}};
  EXPECT_THAT(
      [&] { check(start, 80); },
      ThrowsMessage<Error>(AllOf(HasSubstr("KV cache 131.1 GB"), HasSubstr("--max-total-tokens"))));
}

}  // namespace
}  // namespace nybble::plan
