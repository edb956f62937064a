#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "core/dtype.h"

namespace nybble {

/// Marks a call that runs without the GIL.
using ReleasesGil = nanobind::call_guard<nanobind::gil_scoped_release>;

enum class MomentStorage : uint8_t;

DType parse_precision(const std::string& name);
MomentStorage parse_moment_storage(const std::string& name);

void bind_ranks(nanobind::module_& module);
void bind_packing(nanobind::module_& module);
void bind_models(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_policy(nanobind::module_& module);
void bind_training(nanobind::module_& module);
void bind_remote(nanobind::module_& module);
void bind_divergence(nanobind::module_& module);
void bind_estimates(nanobind::module_& module);
void bind_distillation(nanobind::module_& module);
void bind_checkpoints(nanobind::module_& module);
void bind_prediction(nanobind::module_& module);
void bind_merging(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_calibration(nanobind::module_& module);
void bind_prune(nanobind::module_& module);
void bind_plan(nanobind::module_& module);
void bind_bench(nanobind::module_& module);
void bind_games(nanobind::module_& module);
void bind_text(nanobind::module_& module);

}  // namespace nybble
