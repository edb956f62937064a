#include "remote/round.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "core/error.h"
#include "format/json.h"
#include "remote/identity.h"

namespace nybble {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kVocabulary = 100;

Round round_of(size_t count, size_t prompt_tokens = 2) {
  Request request;
  request.prompt.assign(prompt_tokens, 1);
  request.max_tokens = 2;
  request.stop_tokens = {9};
  return {std::vector(count, request), kVocabulary};
}

Json answer() {
  return Json::parse(R"({"meta_info": {
    "finish_reason": {"type": "length"}, "prompt_tokens": 2, "cached_tokens": 1,
    "output_token_logprobs": [[-0.5, 7, null], [-0.25, 8, null]]}})");
}

TEST(Round, KeepsAPlaceOnItsServerAsOthersEnd) {
  const std::vector<Bundle> all = round_of(4).deal(std::vector{0.0, 0.25, 0.5, 0.75}, 2);
  ASSERT_EQ(all.size(), 2);
  EXPECT_THAT(all[0].requests, ElementsAre(0, 1));
  EXPECT_THAT(all[1].requests, ElementsAre(2, 3));
  const std::vector<Bundle> late = round_of(2).deal(std::vector{0.5, 0.75}, 2);
  ASSERT_EQ(late.size(), 1);
  EXPECT_EQ(late[0].server, 1);
}

TEST(Round, SharesAFailedBundleEvenly) {
  const std::vector<Bundle> bundles = round_of(8).redeal({0, {4, 5, 6, 7}}, 2);
  ASSERT_EQ(bundles.size(), 2);
  EXPECT_THAT(bundles[0].requests, ElementsAre(4, 5));
  EXPECT_THAT(bundles[1].requests, ElementsAre(6, 7));
}

TEST(Round, CutsBundlesAtTheirLimits) {
  const size_t count = Bundle::kMostRequests + 1;
  EXPECT_THAT(round_of(count).deal(std::vector(count, 0.0), 1).at(1).requests,
              ElementsAre(count - 1));
  EXPECT_THAT(round_of(3, Bundle::kMostTokens / 2).deal(std::vector(3, 0.0), 1).at(1).requests,
              ElementsAre(2));
}

TEST(Round, PutsAnswersInTheRequestsOrder) {
  Round round = round_of(2);
  Json stopping = answer();
  stopping["meta_info"]["output_token_logprobs"][1][1] = 9;
  round.receive({1, {1}}, Json::array({stopping}).dump());
  EXPECT_THROW(round.completions(), Error);
  round.receive({0, {0}}, Json::array({answer()}).dump());
  const std::vector<Completion>& completions = round.completions();
  EXPECT_THAT(completions[0].tokens, ElementsAre(7, 8));
  EXPECT_THAT(completions[0].logprobs, ElementsAre(-0.5F, -0.25F));
  EXPECT_EQ(completions[0].cached_tokens, 1);
  EXPECT_FALSE(completions[0].stopped);
  EXPECT_TRUE(completions[1].stopped);
}

TEST(Round, RefusesAReplyThatIsNotWhole) {
  const std::vector<std::array<std::string, 3>> faults = {
      {"/finish_reason/type", R"("abort")", "the reason 'abort'"},
      {"/finish_reason", "null", "not one of /generate"},
      {"/prompt_tokens", "1", "was read as 1"},
      {"/output_token_logprobs", "[]", "has 0 tokens"},
      {"/output_token_logprobs", "[[-1, 7]]", "--context-length"},
      {"/output_token_logprobs/0/0", "null", "not one of /generate"},
      {"/output_token_logprobs/0/1", "100", "not in the vocabulary"}};
  for (const auto& fault : faults) {
    Json bad = answer();
    bad["meta_info"][Json::json_pointer(fault[0])] = Json::parse(fault[1]);
    const auto receive = [&] { round_of(1).receive({0, {0}}, Json::array({bad}).dump()); };
    EXPECT_THAT(receive, ThrowsMessage<Error>(HasSubstr(fault[2])));
  }
  EXPECT_THROW(round_of(1).receive({0, {0}}, "[]"), Error);
  EXPECT_THROW(round_of(1).receive({0, {0}}, "<html>"), Error);
}

TEST(Probe, AllowsRoundingAndNoMore) {
  const Probe probe({1, 2, 3}, {-1, -2});
  const auto reply = [](double first, double second) {
    return str(R"({"meta_info": {"input_token_logprobs": [[null, 1], [)", first, ", 2], [", second,
               ", 3]]}}");
  };
  EXPECT_EQ(probe.difference(reply(-1.1, -1.9)), "");
  EXPECT_THAT(probe.difference(reply(-2, -1)), HasSubstr("are 1 from the trainer's"));
  EXPECT_THROW(probe.difference("{}"), Error);
}

}  // namespace
}  // namespace nybble
