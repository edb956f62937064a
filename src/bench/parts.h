#pragma once

#include "bench/bench.h"
#include "bench/rig.h"
#include "bench/slice.h"

namespace nybble::bench {

/// One set of weights and the sizes to time on it. The fields are those of Options.
struct Case {
  std::vector<int64_t> tokens;
  Depth depth;
  int64_t context = 256;
  int64_t rank = 0;  ///< zero: no adapter
  std::vector<std::string> targets;
  std::vector<std::string> also;
};

// Each reports a row for each count of tokens.

void time_experts(const Rig& rig, const Case& work, const Report& report);
void time_attention(const Rig& rig, const Case& work, const Report& report);
void time_decode(const Rig& rig, const Case& work, const Report& report);
void time_draft(const Rig& rig, const Case& work, const Report& report);
void time_prefill(const Rig& rig, const Case& work, const Report& report);
void time_training(const Rig& rig, const Case& work, const Report& report);
void time_share(const Rig& rig, const Case& work, const Report& report);
void time_recipe(const Rig& rig, const Case& work, const Report& report);
void time_rl(const Rig& rig, const Case& work, const Report& report);

}  // namespace nybble::bench
