#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace nybble {

struct CpuOptions {
  int threads = 0;              ///< zero: every usable core
  std::string instruction_set;  ///< one of cpu_instruction_sets(); empty: the best
};

/// Those of "amx", "avx512_bf16", "avx512", "avx2" and "portable" that run here, best first.
std::vector<std::string> cpu_instruction_sets();

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options = {});

}  // namespace nybble
