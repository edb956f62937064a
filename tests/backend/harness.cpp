#include "backend/harness.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>

#include "backend/devices.h"

namespace nybble::kernel_test {
namespace {

/// Reports where `excess`, an element's error over what is allowed, is above one.
void compare(const std::string& what, const Table& actual, const Table& expected,
             const std::function<double(double, double)>& excess) {
  if (actual.rows != expected.rows || actual.cols != expected.cols) {
    ADD_FAILURE() << what << " is " << Shape{actual.rows, actual.cols} << ", not "
                  << Shape{expected.rows, expected.cols};
    return;
  }
  std::vector<int64_t> wrong;
  int64_t worst = 0;
  double worst_excess = 0;
  double error_squares = 0;
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(actual.values); ++i) {
    const double own = excess(actual.values[i], expected.values[i]);
    error_squares += std::pow(actual.values[i] - expected.values[i], 2);
    squares += std::pow(expected.values[i], 2);
    if (!(own <= 1)) {
      wrong.push_back(i);
    }
    if (!(own <= worst_excess)) {
      worst = i;
      worst_excess = std::isnan(own) ? std::numeric_limits<double>::infinity() : own;
    }
  }
  if (wrong.empty()) {
    return;
  }
  const auto describe = [&](int64_t i) {
    return str(std::setprecision(9), "[", i / actual.cols, "][", i % actual.cols, "] is ",
               actual.values[i], ", not ", expected.values[i]);
  };
  const auto nans = std::ranges::count_if(actual.values, [](double x) { return std::isnan(x); });
  ADD_FAILURE() << what << " " << Shape{actual.rows, actual.cols} << ": " << wrong.size()
                << " wrong, " << nans << " NaN, relative error of the whole "
                << std::sqrt(error_squares / squares) << "\n  worst " << describe(worst) << " ("
                << worst_excess << " times what is allowed)\n  first " << describe(wrong.front())
                << "\n  last  " << describe(wrong.back());
}

}  // namespace

std::vector<Target> targets() {
  std::vector<Target> all;
  all.push_back({"amx", DType::bf16});  // these two leave f32 to avx512
  all.push_back({"avx512_bf16", DType::bf16});
  for (const char* name : {"avx512", "avx2", "portable"}) {
    all.push_back({name, DType::f32});
    all.push_back({name, DType::bf16});
  }
  all.push_back({"cuda", DType::bf16});
  all.push_back({"cuda_portable", DType::bf16});
  return all;
}

std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << target.name << "_" << target.activations;
}

double rounded(double value, DType dtype) {
  if (dtype == DType::i32 || !std::isfinite(value)) {
    return value;
  }
  int exponent = 0;
  const int bits = dtype == DType::bf16 ? 8 : 24;
  const double whole = std::nearbyint(std::ldexp(std::frexp(value, &exponent), bits));
  return std::ldexp(whole, exponent - bits);
}

void Kernel::SetUp() {
  if (!on_gpu()) {
    if (std::ranges::count(cpu_instruction_sets(), GetParam().name) == 0) {
      GTEST_SKIP() << "this processor does not run " << GetParam().name;
    }
    backend_ = make_cpu_backend({.threads = 3, .instruction_set = GetParam().name});
    second_ = make_cpu_backend({.threads = 1, .instruction_set = GetParam().name});
  } else if (const auto obstacle = gpu_obstacle()) {
    GTEST_SKIP() << *obstacle;
  } else {
    backend_ = second_ =
        open_backend({.device = "cuda", .cuda = {.portable = GetParam().name == "cuda_portable"}});
  }
}

Table Kernel::normal(int64_t rows, int64_t cols, double deviation, DType dtype) {
  Table table(rows, cols);
  for (double& value : table.values) {
    value = rounded(deviation * random_.normal(), dtype);
  }
  return table;
}

Table Kernel::normal_f32(int64_t rows, int64_t cols, double deviation) {
  return normal(rows, cols, deviation, DType::f32);
}

Table Kernel::integers(int64_t rows, int64_t cols, int low, int high) {
  Table table(rows, cols);
  for (double& value : table.values) {
    value = random_.between(low, high);
  }
  return table;
}

Indices Kernel::indices(int64_t count, int64_t limit) {
  const Table table = integers(1, count, 0, static_cast<int>(limit - 1));
  return {table.values.begin(), table.values.end()};
}

Indices Kernel::permutation(int64_t count) {
  Indices order = consecutive(0, count);
  for (int i = 1; i < count; ++i) {
    std::swap(order[i], order[random_.between(0, i)]);
  }
  return order;
}

Tensor Kernel::put(const Table& table, DType dtype) {
  Tensor tensor = backend_->arena().persistent(dtype, {table.rows, table.cols});
  std::vector<uint32_t> words;
  std::vector<uint16_t> halves;
  for (const double value : table.values) {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
    if (dtype == DType::bf16) {
      halves.push_back(bits >> 16);
    } else {
      words.push_back(dtype == DType::i32 ? static_cast<int32_t>(value) : bits);
    }
  }
  backend_->write(dtype == DType::bf16 ? static_cast<void*>(halves.data()) : words.data(), tensor);
  return tensor;
}

Tensor Kernel::put_f32(const Table& table) {
  return put(table, DType::f32);
}

Tensor Kernel::put(const Indices& values) {
  return put(Table::row(values), DType::i32);
}

Tensor Kernel::poisoned(int64_t rows, int64_t cols, DType dtype) {
  return put(Table(rows, cols, dtype == DType::i32 ? 0x7F7F7F7F : std::nan("")), dtype);
}

Table Kernel::get(const Tensor& tensor) {
  Table table(tensor.rows(), tensor.cols());
  if (tensor.dtype() == DType::bf16) {
    std::vector<uint16_t> halves(tensor.size());
    backend_->read(tensor, halves.data());
    std::ranges::transform(halves, table.values.begin(),
                           [](uint32_t half) { return std::bit_cast<float>(half << 16); });
  } else if (tensor.dtype() == DType::f32) {
    std::ranges::copy(backend_->download<float>(tensor), table.values.begin());
  } else {
    std::ranges::copy(backend_->download<int32_t>(tensor), table.values.begin());
  }
  return table;
}

void Kernel::run(const std::vector<Tensor>& outputs, const std::function<void(Backend&)>& call) {
  std::vector<Tensor> present = outputs;
  std::erase_if(present, [](const Tensor& tensor) { return !tensor; });
  std::vector<std::vector<std::byte>> before;
  for (const Tensor& output : present) {
    backend_->read(output, before.emplace_back(output.bytes()).data());
  }
  EXPECT_NO_THROW(call(*second_));
  std::vector<Table> first;
  for (size_t i = 0; i < present.size(); ++i) {
    first.push_back(get(present[i]));
    backend_->write(before[i].data(), present[i]);
  }
  EXPECT_NO_THROW(call(*backend_));
  for (size_t i = 0; i < present.size(); ++i) {
    expect_same_bits(str("output ", i, " of a second run"), get(present[i]), first[i]);
  }
}

void Kernel::expect_near(const std::string& what, const Tensor& actual, const Table& expected,
                         double slack) {
  double largest = 0;
  for (const double value : expected.values) {
    largest = std::max(largest, std::abs(value));
  }
  const double rounding = actual.dtype() == DType::bf16 ? kBf16Rounding : 0x1p-24;
  compare(what, get(actual), expected, [&](double got, double wanted) {
    const double allowed = rounding * std::abs(wanted) + slack * largest;
    return got == wanted ? 0 : std::abs(got - wanted) / allowed;
  });
}

void Kernel::expect_equal(const std::string& what, const Tensor& actual, const Table& expected) {
  compare(what, get(actual), expected, [](double got, double wanted) {
    const bool same = got == wanted || (std::isnan(got) && std::isnan(wanted));
    return same ? 0 : 2 + std::abs(got - wanted);
  });
}

void Kernel::expect_same_bits(const std::string& what, const Table& actual, const Table& expected) {
  compare(what + " (bit for bit)", actual, expected, [](double got, double wanted) {
    const bool same = std::bit_cast<uint64_t>(got) == std::bit_cast<uint64_t>(wanted);
    return same ? 0 : 2 + std::abs(got - wanted);
  });
}

void Kernel::expect_batch_invariant(const std::string& what, int64_t count,
                                    const std::function<Table(const Indices&)>& compute) {
  const Table whole = compute(consecutive(0, count));
  for (const int64_t size : {0, 1, 2, 3, 4, 5, 9, 17, 70}) {
    Indices rows = permutation(count);
    rows.resize(std::min(size, count));
    expect_same_bits(str(what, " of ", rows.size(), " rows among ", count), compute(rows),
                     whole.pick(rows));
  }
}

}  // namespace nybble::kernel_test
