#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <new>
#include <vector>

#include "core/arena.h"
#include "core/error.h"
#include "core/random.h"
#include "core/thread_pool.h"

namespace nybble {
namespace {

/// An arena that has room for `blocks` allocations at a time.
Arena small_arena(int blocks) {
  auto left = std::make_shared<int>(blocks);
  const auto allocate = [left](size_t bytes) -> void* {
    if (*left == 0) {
      return nullptr;
    }
    --*left;
    return ::operator new(bytes);
  };
  const auto release = [left](void* block) {
    ++*left;
    ::operator delete(block);
  };
  return Arena({"the test device", allocate, release});
}

TEST(Floats, Bf16RoundsTiesToEvenAndKeepsNan) {
  EXPECT_EQ(bf16_to_float(float_to_bf16(1 + 0x1p-8F)), 1);
  EXPECT_EQ(bf16_to_float(float_to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Floats, F16CoversSubnormalsAndInfinity) {
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0xFBFF), -65504);
  EXPECT_EQ(f16_to_float(0x7C00), std::numeric_limits<float>::infinity());
}

TEST(Arena, RecyclesTemporariesAndRecordsThePeak) {
  const Arena arena = small_arena(2);
  const void* first = arena.temporary(DType::f32, {16, 64}).data();
  EXPECT_EQ(arena.live_bytes(), 0);
  EXPECT_EQ(arena.temporary(DType::bf16, {32, 64}).data(), first);
  EXPECT_EQ(arena.peak_bytes(), 4096);
}

TEST(Arena, GivesUpIdleBlocksBeforeItFails) {
  const Arena arena = small_arena(1);
  arena.temporary(DType::f32, {1, 1});
  const Tensor held = arena.persistent(DType::f32, {100, 100});
  EXPECT_EQ(arena.live_bytes(), 40000);
  EXPECT_THROW(arena.temporary(DType::f32, {1, 1}), Error);
}

#ifdef __SANITIZE_ADDRESS__
TEST(ArenaDeathTest, TheSanitizerSeesAnOverrunAndAUseAfterRelease) {
  const Arena arena({"cpu", std::malloc, std::free});
  Tensor tensor = arena.temporary(DType::f32, {1, 3});
  volatile float* values = tensor.data<float>();
  values[2] = 1;
  EXPECT_DEATH(values[3] = 1, "use-after-poison");
  tensor = {};
  EXPECT_DEATH(values[0] = 1, "use-after-poison");
}
#endif

TEST(Tensor, ViewsShareTheirElementsAndAreChecked) {
  const Tensor whole = small_arena(1).persistent(DType::f32, {4, 6});
  const Tensor rows = whole.with_cols(3).row_range(2, 4);
  EXPECT_EQ(rows.data<float>(), whole.data<float>() + 6);
  EXPECT_FALSE(whole.unique());
  EXPECT_THROW(whole.with_cols(5), Error);
  EXPECT_THROW(whole.row_range(3, 2), Error);
}

TEST(Random, NormalDrawsHaveUnitVariance) {
  constexpr int kDraws = 100'000;
  Random random(7);
  double sum = 0;
  double squares = 0;
  for (int draw = 0; draw < kDraws; ++draw) {
    const double value = random.normal();
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / kDraws, 0, 0.015);
  EXPECT_NEAR(squares / kDraws, 1, 0.02);
}

TEST(ThreadPool, VisitsEveryIndexOnce) {
  ThreadPool pool(4);
  for (int64_t count = 0; count < 500; ++count) {
    std::vector<std::atomic<int>> visits(count);
    pool.for_each(count, 1 + count % 7, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        ++visits[index];
      }
    });
    for (const std::atomic<int>& times : visits) {
      ASSERT_EQ(times, 1);
    }
  }
}

TEST(ThreadPool, RefusesAbsurdNumbersOfThreads) {
  EXPECT_THROW(ThreadPool(-1), Error);
  EXPECT_THROW(ThreadPool(100000), Error);
}

TEST(ThreadPool, FinishesTheShareOfAThreadThatIsHeldUp) {
  constexpr int kPieces = 40;
  ThreadPool pool(2);
  std::atomic<int> finished = 0;
  pool.for_each(kPieces, 1, [&](int64_t begin, int64_t /*end*/) {
    while (begin == 0 && finished < kPieces - 1) {
      std::this_thread::yield();
    }
    ++finished;
  });
  EXPECT_EQ(finished, kPieces);
}

TEST(ThreadPool, RethrowsAndCarriesOn) {
  ThreadPool pool(3);
  const auto fail_once = [](int64_t begin, int64_t) { require(begin != 40, "piece 40"); };
  EXPECT_THROW(pool.for_each(100, 1, fail_once), Error);
  EXPECT_NO_THROW(pool.for_each(40, 1, fail_once));
}

}  // namespace
}  // namespace nybble
