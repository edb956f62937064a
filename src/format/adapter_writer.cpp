#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "format/adapter_file.h"
#include "format/json.h"

namespace nybble {
namespace {

bool is_routed(const LoraEntry& entry) {
  return entry.module.find(".experts.") != std::string::npos;
}

bool is_shared(const LoraEntry& entry) {
  return entry.module.find(".shared_experts.") != std::string::npos;
}

bool is_router(const LoraEntry& entry) {
  return entry.module.ends_with(".mlp.gate");
}

/// A whole number where one gives the entry's scale exactly, as some readers expect.
Json alpha_of(const LoraEntry& entry) {
  const auto rank = static_cast<double>(entry.rank);
  const double alpha = entry.scale * rank;
  if (static_cast<float>(std::round(alpha) / rank) == entry.scale) {
    return std::llround(alpha);
  }
  return alpha;
}

/// The entry whose rank and alpha become the config's own, leaving the fewest exceptions.
const LoraEntry& typical_entry(const std::vector<LoraEntry>& entries) {
  const auto expert = std::ranges::find_if(entries, is_routed);
  return expert == entries.end() ? entries.front() : *expert;
}

/// What PEFT makes of a routed expert's entry: part of one tensor for all of the layer's experts,
/// in which gate and up lie side by side.
LoraEntry as_stacked(LoraEntry entry) {
  const bool down = entry.module.ends_with(".down_proj");
  entry.module.resize(entry.module.find(".experts."));
  entry.module += down ? ".experts.down_proj" : ".experts.gate_up_proj";
  entry.rank *= down ? 1 : 2;
  return entry;
}

/// Bare names such as "up_proj", which every reader knows. They would make PEFT add empty adapters
/// to all routed experts, so an adapter on shared experts alone names the parent too.
std::set<std::string> target_modules(const std::vector<LoraEntry>& entries) {
  const bool qualify =
      std::ranges::any_of(entries, is_shared) && std::ranges::none_of(entries, is_routed);
  std::set<std::string> targets;
  for (const LoraEntry& entry : entries) {
    size_t dot = entry.module.rfind('.');
    if (qualify && entry.module.find(".mlp.") != std::string::npos) {
      dot = entry.module.rfind('.', dot - 1);
    }
    targets.insert(dot == std::string::npos ? entry.module : entry.module.substr(dot + 1));
    if (is_routed(entry)) {
      targets.insert("down_proj");  // without it, PEFT silently drops the experts' gate and up
    }
  }
  return targets;
}

Json adapter_config(const std::string& base_model, const std::vector<LoraEntry>& entries) {
  const LoraEntry& typical = typical_entry(entries);
  std::map<std::string, int64_t> ranks;
  std::map<std::string, Json> alphas;
  const auto add_exception = [&](const LoraEntry& entry) {
    ranks[entry.module] = entry.rank;
    alphas[entry.module] = alpha_of(entry);
  };
  for (const LoraEntry& entry : entries) {
    if (entry.rank != typical.rank || entry.scale != typical.scale) {
      add_exception(entry);
      if (is_routed(entry)) {
        add_exception(as_stacked(entry));
      } else if (is_router(entry)) {
        // PEFT adapts a router's weight, and not its module.
        add_exception({entry.module + ".weight", entry.shape, entry.rank, entry.scale});
      }
    }
  }
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base_model},
          {"r", typical.rank},
          {"lora_alpha", alpha_of(typical)},
          {"lora_dropout", 0.0},
          {"target_modules", target_modules(entries)},
          {"rank_pattern", ranks},
          {"alpha_pattern", alphas},
          {"bias", "none"},
          {"use_rslora", false},
          {"use_dora", false},
          {"inference_mode", true}};
}

Metadata metadata_of(const std::vector<LoraEntry>& entries) {
  std::set<std::string> shared;
  for (const LoraEntry& entry : entries) {
    if (entry.shared_a || entry.shared_b) {
      shared.insert(for_any_expert(entry.module) + (entry.shared_a ? ".lora_A" : ".lora_B"));
    }
  }
  Metadata metadata;
  for (const std::string& name : shared) {
    std::string& list = metadata[kSharedFactorsKey];
    list += str(list.empty() ? "" : ",", name);
  }
  return metadata;
}

}  // namespace

std::string for_any_expert(const std::string& module) {
  constexpr std::string_view kExperts = ".experts.";
  if (const size_t found = module.find(kExperts); found != std::string::npos) {
    const size_t number = found + kExperts.size();
    return str(module.substr(0, number), "*",
               module.substr(std::min(module.find('.', number), module.size())));
  }
  return module;
}

void write_adapter(const std::filesystem::path& folder, const std::string& base_model,
                   const std::vector<LoraEntry>& entries,
                   const std::function<LoraValues(size_t entry)>& values) {
  require(!entries.empty(), "an adapter must adapt at least one layer");
  std::vector<TensorHeader> tensors;
  for (const LoraEntry& entry : entries) {
    const std::string name = "base_model.model." + entry.module;
    tensors.push_back({name + ".lora_A.weight", "F32", {entry.rank, entry.shape.cols}});
    tensors.push_back({name + ".lora_B.weight", "F32", {entry.shape.rows, entry.rank}});
  }
  make_folder(folder);
  SafetensorsWriter weights(folder / "adapter_model.safetensors", tensors, metadata_of(entries));
  require_disk_space(folder, weights.remaining_bytes());
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    const auto [a, b] = values(entry);
    const TensorHeader& header_a = tensors[2 * entry];
    const TensorHeader& header_b = tensors[2 * entry + 1];
    require(std::ssize(a) == header_a.size() && std::ssize(b) == header_b.size(), "the factors of ",
            entries[entry].module, " do not have its shape");
    weights.append(a.data(), header_a.bytes());
    weights.append(b.data(), header_b.bytes());
  }
  const std::string text = json_text(adapter_config(base_model, entries));
  OutputFile config(folder / "adapter_config.json");
  config.write_at(0, text.data(), std::ssize(text));
  weights.commit();
  config.commit();
}

}  // namespace nybble
