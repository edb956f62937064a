#include "plan/report.h"

#include <nlohmann/json.hpp>

#include "format/json.h"

namespace nybble::plan {
namespace {

std::string size_flag(int64_t bytes) {
  constexpr int64_t kMB = 1'000'000;
  if (bytes < 100 * kMB) {
    return str(bytes);
  }
  const int64_t megabytes = ceil_div(bytes, kMB);
  return megabytes % 100 == 0 ? str(static_cast<double>(megabytes) / 1000, "GB")
                              : str(megabytes, "MB");
}

std::vector<std::string> offloaded_names(const Offload& offload) {
  std::vector<std::string> names;
  for (const auto& [name, chosen] : {std::pair("activations", offload.activations),
                                     {"gradients", offload.gradients},
                                     {"optimizer", offload.optimizer},
                                     {"adapter", offload.adapter}}) {
    if (chosen) {
      names.emplace_back(name);
    }
  }
  return names;
}

std::string offload_flag(const Offload& offload) {
  std::string joined;
  for (const std::string& name : offloaded_names(offload)) {
    joined += joined.empty() ? name : "," + name;
  }
  return joined.empty() ? "none" : joined;
}

Json parts_json(const Parts& parts) {
  return {{"weights", parts.weights},         {"adapter", parts.adapter},
          {"gradients", parts.gradients},     {"optimizer", parts.optimizer},
          {"activations", parts.activations}, {"kv_cache", parts.cache}};
}

Json speed_json(const Outline& outline, const Job& job, const Hardware& hardware,
                const Estimate& estimate) {
  const Speed& speed = estimate.speed;
  const Duration total = speed.total();
  Json json{{"tokens_per_second", tokens_per_second(job, estimate)},
            {"step_seconds", total.seconds()},
            {"bottleneck", kLimitNames[static_cast<size_t>(total.bottleneck())]}};
  for (size_t limit = 0; limit < kLimitNames.size(); ++limit) {
    json["seconds_by_limit"][std::string(kLimitNames[limit])] =
        total.seconds(static_cast<Limit>(limit));
  }
  if (job.trains()) {
    json["training_seconds"] = speed.training.seconds();
  }
  if (job.generates()) {
    Setup alone = estimate.setup;
    alone.sequences = 1;
    const Share share(outline, job.adapter, alone.layout);
    json["prefill_seconds"] = speed.prefill.seconds();
    json["decode_seconds"] = speed.decode.seconds();
    json["token_seconds"] = speed.token_seconds;
    json["single_stream_tokens_per_second"] =
        1 / estimate_speed(share, job, alone, hardware).token_seconds;
  }
  return json;
}

/// What a step would take with replies of other lengths, each with its own best setup.
Json episodes_json(const Outline& outline, Job job, const Hardware& hardware, Wishes wishes,
                   const Setup& setup) {
  wishes.layout = setup.layout;
  Json rows = Json::array();
  for (const int64_t tokens : {32, 256, 2048, 16384}) {
    job.reply_tokens = tokens;
    if (job.length() > outline.config().max_positions) {
      break;
    }
    const Estimate estimate =
        best_setup(outline, job, hardware, wishes, setup.weight_memory.has_value());
    rows.push_back(
        {{"reply_tokens", tokens},
         {"step_seconds", estimate.fits() ? Json(estimate.speed.total().seconds()) : Json()}});
  }
  return rows;
}

}  // namespace

std::vector<std::string> setup_flags(const Job& job, const Estimate& estimate,
                                     const Hardware& hardware) {
  const Setup& setup = estimate.setup;
  std::vector<std::string> flags;
  const auto add = [&](const char* name, const auto& value) {
    flags.insert(flags.end(), {name, str(value)});
  };
  if (setup.ranks > 1) {
    add("--tp", setup.layout.tp);
    add("--ep", setup.layout.ep);
    add("--etp", setup.layout.etp);
    add("--dp", setup.replicas());
  }
  const int64_t weights = estimate.memory.device.weights;
  if (setup.weight_memory) {
    add("--weight-memory", size_flag(*setup.weight_memory));
    add("--host-memory", size_flag(setup.pinned_weights));
  } else if (weights > hardware.usable_bytes / 20 * 17) {
    add("--weight-memory", size_flag(weights + weights / 100));  // or the default might stream
  }
  if (job.kind == JobKind::serve) {
    add("--max-running-requests", setup.own_sequences());
    add("--max-total-tokens", setup.cache_tokens);
    add("--chunked-prefill-size", setup.batch_tokens);
    return flags;
  }
  if (setup.weight_memory || !offloaded_names(setup.offload).empty()) {
    add("--offload", offload_flag(setup.offload));
  }
  if (setup.sweep_tokens > 0) {
    add("--sweep-tokens", setup.sweep_tokens);
  }
  if (setup.moments != MomentStorage::f32) {
    add("--optimizer-state", setup.moments == MomentStorage::bf16 ? "bf16" : "host");
  }
  add("--batch-tokens", setup.batch_tokens);
  return flags;
}

std::string plan_report(const Outline& outline, const Job& job, const Hardware& hardware,
                        const Wishes& wishes) {
  const Plan plan = make_plan(outline, job, hardware, wishes);
  const Estimate& chosen = plan.chosen();
  const Setup& setup = chosen.setup;
  const auto obstacle = [](const Estimate& estimate) {
    return estimate.fits() ? Json() : Json(estimate.obstacle);
  };
  Json json{{"fits_resident", plan.resident.fits()},
            {"fits_streamed", plan.streamed.fits()},
            {"resident_obstacle", obstacle(plan.resident)},
            {"streamed_obstacle", obstacle(plan.streamed)},
            {"resident_gpus", plan.resident_gpus ? Json(*plan.resident_gpus) : Json()},
            {"model_type", outline.config().model_type},
            {"checkpoint_bytes", outline.checkpoint_bytes()},
            {"checkpoint_tensors", outline.checkpoint_tensors()},
            {"adapter_parameters", Share(outline, job.adapter, {1, 1, 1}).adapter_values()},
            {"gpu", hardware.gpu.name},
            {"gpus", hardware.gpus},
            {"machines", hardware.machines()},
            {"streamed", plan.streams},
            {"layout",
             {{"tp", setup.layout.tp},
              {"ep", setup.layout.ep},
              {"etp", setup.layout.etp},
              {"dp", setup.replicas()}}},
            {"sequences", setup.sequences},
            {"prompt_tokens", job.prompt_tokens},
            {"reply_tokens", job.reply_tokens},
            {"batch_tokens", setup.batch_tokens},
            {"cache_tokens", setup.cache_tokens},
            {"offload", offloaded_names(setup.offload)},
            {"gpu_memory", parts_json(chosen.memory.device)},
            {"peak_bytes", chosen.memory.device.total()},
            {"usable_bytes", hardware.usable_bytes},
            {"tight", chosen.tight},
            {"host_memory", parts_json(chosen.memory.host)},
            {"host_bytes", chosen.host_bytes},
            {"disk_bytes", plan.disk_bytes}};
  if (chosen.fits()) {
    json.update(speed_json(outline, job, hardware, chosen));
    if (job.kind == JobKind::rl) {
      json["episodes"] = episodes_json(outline, job, hardware, wishes, setup);
    }
    json["flags"] = setup_flags(job, chosen, hardware);
  }
  return json.dump();
}

}  // namespace nybble::plan
