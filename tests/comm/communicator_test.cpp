#include "comm/communicator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "comm/silent.h"
#include "thread_ranks.h"

namespace nybble {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor column(const Communicator& group, const std::vector<int32_t>& values) {
  return group.backend()->upload(values).with_cols(1);
}

std::vector<int32_t> values_of(const Communicator& group, const Tensor& x) {
  return group.backend()->download<int32_t>(x);
}

TEST(Communicator, GathersUnequalRowsInRankOrder) {
  run_ranks(3, [](const Communicator& world) {
    const std::vector<int64_t> rows = {2, 0, 1};
    const Tensor own = column(world, std::vector<int32_t>(rows[world.rank()], -1 - world.rank()));
    EXPECT_THAT(values_of(world, world.all_gather(own, rows)), ElementsAre(-1, -1, -3));
  });
}

TEST(Communicator, AnExchangeOverlapsWithAnother) {
  run_ranks(2, [](const Communicator& world) {
    const bool first = world.rank() == 0;
    const std::vector<int64_t> sent = {first ? 1 : 3, first ? 2 : 0};
    const std::vector<int64_t> received = {first ? 1 : 2, first ? 3 : 0};
    const Tensor x = column(world, first ? std::vector{1, 2, 3} : std::vector{4, 5, 6});
    const Communicator::Pending pending = world.start_all_to_all(x, sent, received);
    EXPECT_THAT(world.all_gather_values(std::vector{world.rank()}), ElementsAre(0, 1));
    EXPECT_EQ(values_of(world, pending()), (first ? std::vector{1, 4, 5, 6} : std::vector{2, 3}));
  });
}

TEST(Communicator, SumsInRankOrderAtEverySizeAndRoundsOnce) {
  // In f32, (2^24 + 1) - 2^24 is 0 in this order alone. In bf16, 256 + 1 + 1 needs one rounding.
  for (const int64_t count : {0, 5, 200'003}) {
    run_ranks(3, [&](const Communicator& world) {
      Backend& backend = *world.backend();
      const auto own = [&](const std::vector<float>& terms) {
        return backend.upload(std::vector<float>(count, terms[world.rank()]));
      };
      EXPECT_EQ(backend.download<float>(world.sum(own({0x1p24F, 1, -0x1p24F}))),
                std::vector<float>(count, 0));

      const Tensor wide = own({256, 1, 1});
      const Tensor narrow = backend.empty(DType::bf16, wide.shape());
      backend.convert(wide, narrow);
      backend.convert(world.sum(narrow), wide);
      EXPECT_EQ(backend.download<float>(wide), std::vector<float>(count, 258));
    });
  }
}

TEST(Communicator, GroupsNumberTheirOwnMembers) {
  run_ranks(4, [](const Communicator& world) {
    const int parity = world.rank() % 2;
    const Communicator group = world.split(std::vector{parity + 2, parity});
    EXPECT_EQ(group.rank(), world.rank() < 2 ? 1 : 0);
    EXPECT_THAT(group.all_gather_values(std::vector{world.rank()}),
                ElementsAre(parity + 2, parity));
  });
}

TEST(Communicator, MovesHostBytesOfAnyLength) {
  run_ranks(3, [](const Communicator& world) {
    const std::string own(size_t{3} * world.rank(), 'x');
    EXPECT_EQ(world.broadcast_bytes(own, 1), "xxx");
    EXPECT_THAT(world.all_gather_bytes(own), ElementsAre("", "xxx", "xxxxxx"));
    EXPECT_EQ(world.gather_bytes(own, 2).size(), world.rank() == 2 ? 3 : 0);
  });
}

TEST(Communicator, CountsMustDivideTheTensor) {
  const auto work = [](const Communicator& world) {
    const std::vector<int64_t> rows = {1, 1};
    world.all_to_all(column(world, {1, 2, 3}), rows, rows);
  };
  EXPECT_THAT([&] { run_ranks(2, work); }, ThrowsMessage<Error>(HasSubstr("add up to 2")));
}

TEST(SilentCommunicator, CountsTrafficAndHearsItself) {
  const Communicator world = silent_communicator(1, 4, make_cpu_backend({.threads = 1}));
  EXPECT_THAT(values_of(world, world.all_gather(column(world, {7, 8}))),
              ElementsAre(7, 8, 7, 8, 7, 8, 7, 8));
  EXPECT_EQ(world.traffic().exchanges, 1);
  EXPECT_EQ(world.traffic().sent_bytes, 3 * 8);
  EXPECT_EQ(world.traffic().received_bytes, 3 * 8);
}

}  // namespace
}  // namespace nybble
