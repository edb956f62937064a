#pragma once

#include <string>
#include <vector>

#include "plan/planner.h"

namespace nybble::plan {

/// The flags that make sft, rl or serve use a setup, but for its count of sequences in training.
std::vector<std::string> setup_flags(const Job& job, const Estimate& estimate,
                                     const Hardware& hardware);

/// Makes a plan, and gives it as the JSON object that docs/reference/planning.md describes.
std::string plan_report(const Outline& outline, const Job& job, const Hardware& hardware,
                        const Wishes& wishes);

}  // namespace nybble::plan
