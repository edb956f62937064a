#include "remote/sglang_adapter.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "format/adapter_file.h"
#include "format/json.h"
#include "remote/torch_pickle.h"

namespace nybble {
namespace {

std::string leaf_of(const std::string& module) {
  return module.substr(module.rfind('.') + 1);
}

/// SGLang stacks the factors of projections that it fuses. It makes up zeros for an absent k_proj
/// or up_proj, and drops or fails on any other incomplete stack.
void require_whole_stacks(const std::vector<LoraEntry>& entries) {
  const std::map<std::string, std::string> partners = {
      {"q_proj", "v_proj"},
      {"k_proj", "q_proj"},
      {"v_proj", "q_proj"},
      {"up_proj", "gate_proj"},
      {"q_a_proj", "kv_a_proj_with_mqa"},
      {"kv_a_proj_with_mqa", "q_a_proj"},
  };
  std::set<std::string_view> modules;
  for (const LoraEntry& entry : entries) {
    modules.insert(entry.module);
  }
  for (const LoraEntry& entry : entries) {
    if (const auto found = partners.find(leaf_of(entry.module)); found != partners.end()) {
      const auto& [leaf, partner] = *found;
      const std::string parent = entry.module.substr(0, entry.module.size() - leaf.size());
      require(modules.contains(parent + partner), "SGLang cannot apply an adapter to ",
              entry.module, " without one on ", partner, ": add that to --targets");
    }
  }
}

/// A server refuses an adapter with a target that it was not started with. It leaves routed
/// experts unadapted unless it was started with both of their stacks, so both are named.
std::set<std::string> target_modules(const std::vector<LoraEntry>& entries) {
  std::set<std::string> targets;
  for (const LoraEntry& entry : entries) {
    targets.insert(leaf_of(entry.module));
    if (for_any_expert(entry.module) != entry.module) {
      targets.insert({"gate_proj", "down_proj"});
    }
  }
  return targets;
}

/// The factors that give `entry`'s product at the rank and scale of `common`.
LoraValues conformed(LoraValues own, const LoraEntry& entry, const LoraEntry& common) {
  own.a.resize(common.rank * entry.shape.cols);
  std::vector<float> b(entry.shape.rows * common.rank);
  const float ratio = entry.scale / common.scale;
  for (int64_t index = 0; index < std::ssize(own.b); ++index) {
    b[index / entry.rank * common.rank + index % entry.rank] = ratio * own.b[index];
  }
  own.b = std::move(b);
  return own;
}

}  // namespace

std::string write_sglang_adapter(const std::filesystem::path& folder,
                                 const std::filesystem::path& pickle) {
  const AdapterFile file(folder);
  const std::vector<LoraEntry>& entries = file.entries();
  require_whole_stacks(entries);
  LoraEntry common = std::ranges::max(entries, {}, &LoraEntry::rank);
  if (common.scale == 0) {
    common.scale = 1;
  }

  std::ofstream stream(pickle, std::ios::binary);
  TorchPickle tensors(stream);
  for (size_t index = 0; index < entries.size(); ++index) {
    const LoraEntry& entry = entries[index];
    const LoraValues values = conformed(file.read(index), entry, common);
    const std::string name = "base_model.model." + entry.module;
    tensors.add(name + ".lora_A.weight", {common.rank, entry.shape.cols}, values.a);
    tensors.add(name + ".lora_B.weight", {entry.shape.rows, common.rank}, values.b);
  }
  tensors.finish();
  stream.close();
  require(stream.good(), "cannot write ", pickle.string());

  const Json config = {{"peft_type", "LORA"},
                       {"r", common.rank},
                       {"lora_alpha", common.scale * static_cast<double>(common.rank)},
                       {"target_modules", target_modules(entries)}};
  return config.dump();
}

}  // namespace nybble
