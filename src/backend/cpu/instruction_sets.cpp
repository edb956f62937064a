// Which kernels this processor can run.

#ifdef NYBBLE_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "backend/cpu/cpu_backend.h"

namespace nybble {
namespace cpu {
namespace {

#ifdef NYBBLE_X86

/// Also asks Linux to keep this process's tile registers, without which AMX instructions fault.
bool enable_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void add_avx512(std::vector<Kernels>& usable) {
  const auto add = [&](const char* name, const Bf16Kernels* bf16) {
    usable.push_back({name, &avx512::kProducts, &avx512::kRows, &avx512::kSoftmax, bf16});
  };
  if (enable_amx()) {
    add("amx", &amx::kBf16);
  }
  // The bf16 dot product doubles the f32 rate on AMD's cores, but does not reach it on Intel's.
  const bool has_dot = __builtin_cpu_supports("avx512bf16");
  const bool dot_is_faster = __builtin_cpu_is("amd");
  if (has_dot && dot_is_faster) {
    add("avx512_bf16", &avx512_bf16::kBf16);
  }
  add("avx512", nullptr);
  if (has_dot && !dot_is_faster) {
    add("avx512_bf16", &avx512_bf16::kBf16);
  }
}

#endif

/// Best first.
std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable;
#ifdef NYBBLE_X86
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      add_avx512(usable);
    }
    usable.push_back({"avx2", &avx2::kProducts, &avx2::kRows, &avx2::kSoftmax});
  }
#endif
  usable.push_back({"portable", &portable::kProducts, &portable::kRows, &portable::kSoftmax});
  return usable;
}

}  // namespace

Kernels choose_kernels(const CpuOptions& options) {
  std::string names;
  for (const Kernels& kernels : usable_kernels()) {
    if (options.instruction_set.empty() || options.instruction_set == kernels.name) {
      return kernels;
    }
    names += str(names.empty() ? "" : ", ", kernels.name);
  }
  fail("this processor has no instruction set '", options.instruction_set, "': choose from ",
       names);
}

}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::usable_kernels()) {
    names.emplace_back(kernels.name);
  }
  return names;
}

}  // namespace nybble
