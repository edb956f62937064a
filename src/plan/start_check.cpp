#include "plan/start_check.h"

#include <algorithm>
#include <fstream>

#include "backend/link.h"
#include "core/host_memory.h"
#include "models/memory.h"
#include "models/sharding.h"
#include "plan/report.h"

namespace nybble::plan {
namespace {

int64_t free_swap_bytes() {
  std::ifstream figures("/proc/meminfo");
  int64_t kibibytes = 0;
  for (std::string word; figures >> word;) {
    if (word == "SwapFree:") {
      figures >> kibibytes;
    }
  }
  return kibibytes * 1024;
}

/// What the engine makes of the flags.
Setup setup_of(const Share& share, const Start& start, const Room& room) {
  const Wishes& wishes = start.wishes;
  Setup setup{.layout = share.layout(),
              .ranks = start.ranks,
              .sequences = wishes.sequences.value_or(1),
              .batch_tokens = wishes.batch_tokens.value_or(1),
              .moments = wishes.moments.value_or(MomentStorage::f32),
              .cache_tokens = wishes.cache_tokens.value_or(0)};
  const int64_t limit =
      wishes.weight_memory.value_or(default_weight_memory(share.weights(), room.device_bytes));
  if (limit < share.weights().total()) {
    setup.weight_memory = std::max(limit, share.weights().least());
  }
  const bool streamed = setup.weight_memory.has_value();
  const bool offloads = streamed && !room.unified;
  setup.offload = wishes.offload.value_or(
      Offload{.activations = offloads, .gradients = offloads, .optimizer = offloads});
  if (MemoryUse{streamed, setup.offload}.sweeps()) {
    setup.sweep_tokens = wishes.sweep_tokens.value_or(setup.batch_tokens);
  }
  return setup;
}

std::string listed(const Parts& parts) {
  std::string text;
  for (const auto& [name, bytes] : {std::pair("weights", parts.weights),
                                    {"adapter", parts.adapter},
                                    {"gradients", parts.gradients},
                                    {"optimizer", parts.optimizer},
                                    {"activations", parts.activations},
                                    {"KV cache", parts.cache}}) {
    if (bytes > parts.total() / 100) {
      text += str(text.empty() ? "" : ", ", name, " ", in_units(bytes));
    }
  }
  return text;
}

/// What is lacking, or nothing.
std::string shortage(Memory memory, const Room& room) {
  if (!room.gpu) {
    // The weights are the files' pages. And in f32, the adapter needs no second copy of itself.
    memory.device.weights = memory.device.adapter = 0;
  }
  if (room.unified) {  // offloading makes no room
    for (const auto part : {&Parts::gradients, &Parts::optimizer, &Parts::activations}) {
      memory.device.*part = std::max(memory.device.*part, memory.host.*part);
    }
  }
  const auto lack = [](const Parts& parts, int64_t free, const char* place) {
    return parts.total() <= free ? std::string()
                                 : str(in_units(parts.total()), " of ", place, " (", listed(parts),
                                       "), and ", in_units(free), " are free");
  };
  const std::string device =
      lack(memory.device, room.device_bytes, room.gpu ? "GPU memory" : "memory");
  return device.empty() ? lack(memory.host, room.host_bytes, "host memory") : device;
}

/// The planner's choice for this machine, in which only the job's own meaning is kept.
std::string advice(const Outline& outline, const Start& start, const Layout& layout,
                   const Room& room) {
  if (start.job.kind == JobKind::score) {
    return room.gpu ? "Lower --weight-memory, or use shorter sequences or more devices"
                    : "Use shorter sequences";
  }
  const bool trains = start.job.trains();
  const std::string smaller =
      trains ? "Lower --rank or --max-length, narrow --targets, or use --shared-outer, "
               "--optimizer-state bf16 or more devices"
             : "Lower --max-total-tokens, or use --kv-cache-dtype fp8_e4m3 or more devices";
  if (room.gpu) {
    Hardware hardware = with_gpus(hardware_named("H100"), start.ranks);
    hardware.gpu.unified = room.unified;
    hardware.usable_bytes = room.device_bytes;
    hardware.host_bytes = room.host_bytes * hardware.gpus_per_machine();
    const Wishes wishes{.layout = layout,
                        .sequences = trains ? start.wishes.sequences : std::nullopt};
    for (const bool streamed : {false, true}) {
      const Estimate estimate = best_setup(outline, start.job, hardware, wishes, streamed);
      if (estimate.fits()) {
        std::string flags;
        for (const std::string& word : setup_flags(start.job, estimate, hardware)) {
          flags += " " + word;
        }
        return str("It should fit with", flags, start.job.recompute ? "" : " --no-recompute");
      }
    }
  }
  return smaller + "; nybble plan shows what each would save";
}

}  // namespace

Room measure_room(const DeviceOptions& device, int local_ranks) {
  const int64_t host = (available_host_bytes() + free_swap_bytes()) / local_ranks;
  const bool automatic = device.device == "auto" && device.activations == DType::bf16;
  if ((device.device != "cuda" && !automatic) || gpu_obstacle()) {
    return {.unified = true, .device_bytes = host, .host_bytes = host};
  }
  const std::shared_ptr<Backend> backend = open_backend(device);
  return {true, backend->link().shares_memory(), backend->free_bytes(), host};
}

std::string check_start(const Outline& outline, const Start& start, const Room& room) {
  const Layout layout = fit_layout(outline.config(), start.wishes.layout, start.ranks);
  const Share share(outline, start.job.adapter, layout);
  if (start.wishes.weight_memory && !outline.has_files()) {  // else loading says so, to the byte
    check_weight_memory(*start.wishes.weight_memory, share.weights().least());
  }
  const Setup setup = setup_of(share, start, room);

  // The least that the job can need: one sequence with one target, kernels without working memory,
  // and activations well under their estimate.
  Job least = start.job;
  least.prompt_tokens = std::max<int64_t>(start.certain_tokens - 1, 1);
  least.reply_tokens = 1;
  Setup alone = setup;
  alone.sequences = 1;
  Memory certain = estimate_memory(share, least, alone, Gpu());
  for (Parts* parts : {&certain.device, &certain.host}) {
    parts->activations = parts->activations / 5 * 4;
  }
  if (const std::string lack = shortage(certain, room); !lack.empty()) {
    fail("this job needs at least ", lack, ". ", advice(outline, start, layout, room));
  }

  const Gpu gpu = room.gpu ? hardware_named("H100").gpu : Gpu();
  const std::string lack = shortage(estimate_memory(share, start.job, setup, gpu), room);
  return lack.empty() ? ""
                      : str("With sequences of ", start.job.length(), " tokens this job may need ",
                            lack, ". ", advice(outline, start, layout, room));
}

}  // namespace nybble::plan
