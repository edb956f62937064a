#include "comm/crew.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"

namespace nybble {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr Crew::Channel kCalls = Crew::Channel::calls;

class CrewTest : public testing::Test {
 protected:
  Seat seat(int node) const { return {{"127.0.0.1", leader_->port()}, 3, node, 0, "secret"}; }

  std::shared_ptr<Crew> leader_ = Crew::lead({{"127.0.0.1", 0}, 3, 0, 0, "secret"}, 3, 30);
};

TEST_F(CrewTest, CarriesMessagesLargerThanASocketHolds) {
  const auto second = Crew::join(seat(2));
  const auto first = Crew::join(seat(1));
  ASSERT_TRUE(leader_->assembled(30));
  const std::string large(size_t{20} << 20, 'x');
  leader_->send(kCalls, large);
  for (const auto& follower : {second, first}) {
    EXPECT_TRUE(follower->receive(kCalls) == large);
    follower->send(kCalls, str("from ", follower->rank()));
  }
  EXPECT_THAT(leader_->collect(kCalls), ElementsAre("from 1", "from 2"));
  leader_->close();
  EXPECT_EQ(first->receive(kCalls), std::nullopt);
}

TEST_F(CrewTest, EveryRankHearsWhoHasDied) {
  const auto first = Crew::join(seat(1));
  Crew::join(seat(2)).reset();
  const auto names_it = ThrowsMessage<Error>(AllOf(StartsWith("rank 2 ("), HasSubstr("has died")));
  EXPECT_THAT([&] { leader_->collect(kCalls); }, names_it);
  EXPECT_THAT([&] { first->receive(kCalls); }, names_it);
}

TEST_F(CrewTest, RefusesAProcessThatDoesNotFitAndGoesOn) {
  const auto first = Crew::join(seat(1));
  Seat stranger = seat(2);
  stranger.token = "another";
  EXPECT_THAT([&] { Crew::join(stranger); }, ThrowsMessage<Error>(HasSubstr("another job")));
  EXPECT_THAT([&] { Crew::join(seat(1)); }, ThrowsMessage<Error>(HasSubstr("--node-rank")));
  EXPECT_FALSE(leader_->assembled(0));
  const auto second = Crew::join(seat(2));
  EXPECT_TRUE(leader_->assembled(30));
}

TEST(Crew, NamesTheRanksThatNeverCame) {
  const auto leader = Crew::lead({{"127.0.0.1", 0}}, 2, 1);
  EXPECT_THAT([&] { leader->assembled(30); },
              ThrowsMessage<Error>(StartsWith("rank 1 did not reach rank 0")));
}

}  // namespace
}  // namespace nybble
