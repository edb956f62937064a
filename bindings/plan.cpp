#include <nanobind/stl/filesystem.h>

#include <map>

#include "aliases.h"
#include "bindings.h"
#include "models/memory.h"
#include "plan/report.h"
#include "plan/start_check.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

/// A job on one checkpoint, and what is settled about how to run it.
struct Planner {
  const plan::Outline* outline = nullptr;
  plan::Job job;
  plan::Wishes wishes;
};

plan::JobKind parse_job(const std::string& name) {
  static const std::map<std::string, plan::JobKind> kinds{{"sft", plan::JobKind::sft},
                                                          {"rl", plan::JobKind::rl},
                                                          {"serve", plan::JobKind::serve},
                                                          {"score", plan::JobKind::score}};
  require(kinds.contains(name), "unknown job '", name, "': choose sft, rl, serve or score");
  return kinds.at(name);
}

void construct_planner(Planner* self, const plan::Outline& outline, const std::string& job,
                       int64_t prompt_tokens, int64_t reply_tokens, int64_t samples, bool recompute,
                       bool fp8_cache) {
  new (self) Planner{
      &outline, {parse_job(job), {}, prompt_tokens, reply_tokens, samples, recompute, fp8_cache}};
}

void settle(Planner& self, int tp, int ep, int etp, const MemoryOptions& memory, Count sequences,
            Count batch_tokens, Count cache_tokens,
            const std::optional<std::string>& optimizer_state) {
  self.wishes = {.layout = {tp, ep, etp},
                 .sequences = sequences,
                 .batch_tokens = batch_tokens,
                 .sweep_tokens = memory.sweep_tokens > 0 ? Count(memory.sweep_tokens) : Count(),
                 .cache_tokens = cache_tokens,
                 .weight_memory = memory.weights.device,
                 .offload = memory.offload};
  if (optimizer_state) {
    self.wishes.moments = parse_moment_storage(*optimizer_state);
  }
}

void use_new_adapter(Planner& self, int64_t rank, const Names& targets, bool shared_outer) {
  self.job.adapter = plan::new_adapter_form(
      self.outline->table(), {.rank = rank, .targets = targets, .shared_outer = shared_outer});
}

void use_saved_adapter(Planner& self, const std::filesystem::path& folder) {
  self.job.adapter = plan::saved_adapter_form(self.outline->table(), folder);
}

std::string report(const Planner& self, const std::string& gpus, Count host_bytes,
                   Count disk_bytes) {
  plan::Hardware hardware = plan::hardware_named(gpus);
  hardware.host_bytes = host_bytes;
  hardware.disk_bytes = disk_bytes;
  return plan::plan_report(*self.outline, self.job, hardware, self.wishes);
}

std::string check(const Planner& self, const std::string& device, const std::string& precision,
                  int ranks, int local_ranks, int64_t certain_tokens) {
  const DeviceOptions where{.device = device, .activations = parse_precision(precision)};
  return plan::check_start(*self.outline, {self.job, self.wishes, ranks, certain_tokens},
                           plan::measure_room(where, local_ranks));
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<plan::Outline>(module, "Outline")
      .def(nb::init<const std::filesystem::path&>(), "folder"_a, ReleasesGil())
      .def_prop_ro("max_positions",
                   [](const plan::Outline& self) { return self.config().max_positions; });

  nb::class_<Planner>(module, "Planner")
      .def("__init__", &construct_planner, "outline"_a, "job"_a, nb::kw_only(),
           "prompt_tokens"_a = 0, "reply_tokens"_a, "samples"_a = 1, "recompute"_a = true,
           "fp8_cache"_a = false, nb::keep_alive<1, 2>())
      .def("settle", &settle, nb::kw_only(), "tp"_a, "ep"_a, "etp"_a, "memory"_a,
           "sequences"_a = nb::none(), "batch_tokens"_a = nb::none(), "cache_tokens"_a = nb::none(),
           "optimizer_state"_a = nb::none())
      .def("use_new_adapter", &use_new_adapter, "rank"_a, "targets"_a, "shared_outer"_a)
      .def("use_saved_adapter", &use_saved_adapter, "folder"_a, ReleasesGil())
      .def("report", &report, "gpus"_a, "host_bytes"_a.none(), "disk_bytes"_a.none(), ReleasesGil())
      .def("check", &check, nb::kw_only(), "device"_a, "precision"_a, "ranks"_a, "local_ranks"_a,
           "certain_tokens"_a, ReleasesGil());
}

}  // namespace nybble
