#pragma once

// The fixture of the kernel suite, which runs on every back end and activation type.

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/reference.h"
#include "core/random.h"

namespace nybble::kernel_test {

/// The most that rounding to bf16 changes a value, relatively.
constexpr double kBf16Rounding = 0x1p-8;
/// What f32 arithmetic may lose, relative to a result's largest element: 256 roundings of 2^-24,
/// which covers sums of some thousands of terms and exponentials of arguments up to a hundred.
constexpr double kF32Arithmetic = 0x1p-16;

struct Target {
  std::string name;  ///< an instruction set, "cuda" or "cuda_portable"
  DType activations = DType::f32;
};

std::ostream& operator<<(std::ostream& out, const Target& target);

/// Every instruction set with its activation types, and CUDA. Those that are absent here skip.
std::vector<Target> targets();

#define NYBBLE_ON_EVERY_TARGET(Suite)                                      \
  INSTANTIATE_TEST_SUITE_P(Kernels, Suite, ::testing::ValuesIn(targets()), \
                           ::testing::PrintToStringParamName())

class Kernel : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  Backend& backend() { return *backend_; }
  static DType activations() { return GetParam().activations; }
  static bool on_gpu() { return GetParam().name.starts_with("cuda"); }

  /// Normal values that `dtype` holds exactly.
  Table normal(int64_t rows, int64_t cols, double deviation = 1, DType dtype = activations());
  Table normal_f32(int64_t rows, int64_t cols, double deviation = 1);
  Table integers(int64_t rows, int64_t cols, int low, int high);
  Indices indices(int64_t count, int64_t limit);
  Indices permutation(int64_t count);

  // Tensors are exactly sized, so that sanitizers see overruns.
  Tensor put(const Table& table, DType dtype = activations());
  Tensor put_f32(const Table& table);
  Tensor put(const Indices& values);
  /// Filled with NaN, or with an absurd index.
  Tensor poisoned(int64_t rows, int64_t cols, DType dtype = activations());
  Table get(const Tensor& tensor);

  /// Runs `call` twice from the same `outputs`, on the CPU with different numbers of threads, and
  /// expects the same bits. Absent outputs are skipped.
  void run(const std::vector<Tensor>& outputs, const std::function<void(Backend&)>& call);

  /// Allows the rounding to the tensor's type, plus `slack` times the largest expected value.
  void expect_near(const std::string& what, const Tensor& actual, const Table& expected,
                   double slack = kF32Arithmetic);
  void expect_equal(const std::string& what, const Tensor& actual, const Table& expected);
  static void expect_same_bits(const std::string& what, const Table& actual, const Table& expected);

  /// `compute` makes a row of results for each listed row of its input. Expects those bits
  /// whichever of the `count` rows are listed, and in any order.
  void expect_batch_invariant(const std::string& what, int64_t count,
                              const std::function<Table(const Indices&)>& compute);

  Random random_{2026};

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Backend> second_;
};

/// The nearest value of the type.
double rounded(double value, DType dtype);

}  // namespace nybble::kernel_test
