#include "comm/watchdog.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"

namespace nybble {
namespace {

using State = Pulse::State;
using testing::HasSubstr;
using testing::Optional;
using testing::StartsWith;

constexpr int kTimeout = 100;

/// Three ranks, of which those that have a pulse send it every second.
class WatchdogTest : public testing::Test {
 protected:
  WatchdogTest() {
    for (int rank = 0; rank < 3; ++rank) {
      watchdog_.enlist(rank, str("rank ", rank));
    }
  }

  std::optional<std::string> run(int seconds, const std::vector<Pulse>& pulses) {
    for (int second = 0; second < seconds; ++second) {
      for (int rank = 0; rank < std::ssize(pulses); ++rank) {
        watchdog_.heard_from(rank);
        watchdog_.note(rank, pulses[rank]);
      }
      if (std::optional<std::string> fault = watchdog_.advance(1)) {
        return fault;
      }
    }
    return std::nullopt;
  }

  Watchdog watchdog_{3, kTimeout};
};

TEST_F(WatchdogTest, Rank0MayWorkAloneForAnyTime) {
  EXPECT_EQ(run(10 * kTimeout, {{State::working}, {State::idle}, {State::idle}}), std::nullopt);
}

TEST_F(WatchdogTest, WaitsThatEndAreNoFault) {
  for (int64_t ended = 0; ended < 5; ++ended) {
    const Pulse waiting = {State::exchanging, ended};
    EXPECT_EQ(run(kTimeout - 1, {waiting, waiting, {State::working}}), std::nullopt);
  }
}

TEST_F(WatchdogTest, NamesTheRankThatOthersWaitFor) {
  const std::vector<Pulse> pulses = {{State::exchanging}, {State::idle}, {State::working}};
  EXPECT_EQ(run(kTimeout, pulses), std::nullopt);
  EXPECT_THAT(run(1, pulses), Optional(StartsWith("rank 2 is stuck")));
}

TEST_F(WatchdogTest, NamesASilentRank) {
  const std::vector<Pulse> pulses = {{State::exchanging}, {State::exchanging}};
  EXPECT_EQ(run(60, pulses), std::nullopt);
  EXPECT_THAT(run(1, pulses), Optional(StartsWith("rank 2 has not answered for 60 s")));
}

TEST_F(WatchdogTest, AnErrorIsAFaultOnlyIfOthersWaitOn) {
  const Pulse failed = {State::idle, 0, "out of memory"};
  EXPECT_EQ(run(30, {{State::working}, failed, failed}), std::nullopt);
  EXPECT_THAT(run(6, {{State::exchanging}, failed, {State::exchanging}}),
              Optional(HasSubstr("rank 1 failed: out of memory")));
}

}  // namespace
}  // namespace nybble
