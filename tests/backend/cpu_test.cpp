// What only the CPU back end promises.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "backend/cpu/cpu.h"
#include "backend/harness.h"
#include "backend/peaks.h"

namespace nybble {
namespace {

template <typename Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(Cpu, TakesTheBestInstructionSet) {
  const std::vector<std::string> sets = cpu_instruction_sets();
  EXPECT_EQ(sets.back(), "portable");
  EXPECT_EQ(make_cpu_backend({.threads = 2})->description(),
            "cpu (" + sets.front() + ", 2 threads)");
}

TEST(Cpu, HasNoInstructionSetThatTheKernelSuiteLeavesOut) {
  for (const std::string& set : cpu_instruction_sets()) {
    EXPECT_GT(std::ranges::count(kernel_test::targets(), set, &kernel_test::Target::name), 0)
        << set;
  }
}

TEST(Cpu, MeasuresPeaksThatACoreCouldHave) {
  const Peaks peaks = measure_cpu_peaks({.threads = 1});
  EXPECT_EQ(peaks.flops_source, cpu_instruction_sets().front());
  // A loop that the compiler had dropped would exceed these.
  EXPECT_GT(peaks.bytes_per_second, 0);
  EXPECT_LT(peaks.bytes_per_second, 1e12);
  EXPECT_GT(peaks.flops_per_second, 0);
  EXPECT_LT(peaks.flops_per_second, 2e13);
}

TEST(Cpu, NamesTheChoicesForAnUnknownInstructionSet) {
  const std::string error = error_of([] { make_cpu_backend({.instruction_set = "mmx"}); });
  EXPECT_NE(error.find("'mmx'"), std::string::npos) << error;
  EXPECT_NE(error.find("portable"), std::string::npos) << error;
}

TEST(Cpu, ReadsWeightsWhereTheyLie) {
  const auto backend = make_cpu_backend();
  const auto values = std::make_shared<std::vector<float>>(std::vector<float>{1, 2});
  const HostMatrix matrix = {
      .shape = {1, 2}, .data = reinterpret_cast<const std::byte*>(values->data()), .owner = values};
  const auto weight = backend->load_weight({&matrix, 1});
  EXPECT_EQ(backend->arena().live_bytes(), 0);
  values->back() = 5;
  const Tensor y = backend->empty(DType::f32, {1, 1});
  backend->matmul(backend->upload<float>({10, 100}), *weight, {}, y);
  EXPECT_EQ(backend->download<float>(y), std::vector<float>{510});
}

TEST(Cpu, RefusesATokenOutsideTheTable) {
  const auto backend = make_cpu_backend();
  const auto table = backend->view_weight(backend->empty(DType::f32, {5, 4}), 1);
  const Tensor y = backend->empty(DType::f32, {1, 4});
  EXPECT_EQ(error_of([&] { backend->embed(*table, backend->upload<int32_t>({5}), y); }),
            "token 5 is out of range: there are 5");
}

}  // namespace
}  // namespace nybble
