#include "backend/cpu/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <limits>
#include <new>

#include "backend/cpu/cpu_backend.h"

namespace nybble {
namespace cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

/// Best first.
std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable;
#ifdef NYBBLE_X86
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      usable.push_back({"avx512", &avx512::kProducts, &avx512::kRows, &avx512::kSoftmax});
    }
    usable.push_back({"avx2", &avx2::kProducts, &avx2::kRows, &avx2::kSoftmax});
  }
#endif
  usable.push_back({"portable", &portable::kProducts, &portable::kRows, &portable::kSoftmax});
  return usable;
}

Arena::Allocator host_allocator() {
  return {
      .device = "cpu",
      .allocate = [](size_t bytes) { return ::operator new(bytes, kAlignment, std::nothrow); },
      .release = [](void* block) { ::operator delete(block, kAlignment); },
  };
}

/// The number after `key` in a file of such lines, or `otherwise`.
int64_t read_figure(const char* path, const std::string& key, int64_t otherwise) {
  std::ifstream file(path);
  std::string word;
  int64_t value = 0;
  while (file >> word >> value) {
    if (word == key) {
      return value;
    }
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return otherwise;
}

}  // namespace

CpuBackend::CpuBackend(const Kernels& kernels, int threads)
    : kernels_(kernels), arena_(host_allocator()), pool_(threads) {}

std::string CpuBackend::device() const {
  return "cpu";
}

std::string CpuBackend::description() const {
  return str("cpu (", kernels_.name, ", ", pool_.size(),
             pool_.size() == 1 ? " thread)" : " threads)");
}

bool CpuBackend::supports(DType activations) const {
  return activations == DType::f32 || activations == DType::bf16;
}

const Arena& CpuBackend::arena() const {
  return arena_;
}

int64_t CpuBackend::free_bytes() const {
  const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  const int64_t unclaimed = installed - arena_.live_bytes();
  int64_t available = read_figure("/proc/meminfo", "MemAvailable:", unclaimed / 1024) * 1024;
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    const int64_t used = read_figure("/sys/fs/cgroup/memory.stat", "anon", arena_.live_bytes());
    available = std::min(available, limit - used);
  }
  return std::max<int64_t>(available, 0);
}

void CpuBackend::write(const void* host, const Tensor& to) {
  std::copy_n(static_cast<const std::byte*>(host), to.bytes(), to.data<std::byte>());
}

void CpuBackend::read(const Tensor& from, void* host) {
  std::copy_n(from.data<std::byte>(), from.bytes(), static_cast<std::byte*>(host));
}

void CpuBackend::synchronize() {}

void CpuBackend::zero(const Tensor& tensor) {
  parallel(tensor.bytes(), 16 * kPiece, [&](int64_t begin, int64_t end) {
    std::memset(tensor.data<std::byte>() + begin, 0, end - begin);
  });
}

}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::usable_kernels()) {
    names.emplace_back(kernels.name);
  }
  return names;
}

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  require(options.threads >= 0, "the number of threads cannot be negative, but is ",
          options.threads);
  std::string names;
  for (const cpu::Kernels& kernels : cpu::usable_kernels()) {
    if (options.instruction_set.empty() || options.instruction_set == kernels.name) {
      return std::make_shared<cpu::CpuBackend>(kernels, options.threads);
    }
    names += str(names.empty() ? "" : ", ", kernels.name);
  }
  fail("this processor has no instruction set '", options.instruction_set, "': choose from ",
       names);
}

}  // namespace nybble
