#include "compress/prune_config.h"

#include <fnmatch.h>

#include <functional>
#include <nlohmann/json.hpp>

#include "compress/prune_tensors.h"
#include "core/error.h"
#include "format/files.h"
#include "format/json.h"
#include "format/name_pattern.h"
#include "models/config.h"

namespace nybble {
namespace {

constexpr std::string_view kRegexMark = "re:";

/// compressed-tensors' regular expressions are anchored at the start. Anything else is a glob,
/// which names a module, one of its parents, or the end of either's name.
std::function<bool(const std::string&)> matcher(const std::string& pattern) {
  if (pattern.starts_with(kRegexMark)) {
    return [regex = NamePattern(pattern.substr(kRegexMark.size()))](const std::string& module) {
      return regex.matches_start(module);
    };
  }
  return [glob = "*." + pattern + ".*"](const std::string& module) {
    return fnmatch(glob.c_str(), ("." + module + ".").c_str(), 0) == 0;
  };
}

/// Rewrites the names and patterns in quantization settings.
class Renumbering {
 public:
  Renumbering(const std::set<std::string>& modules, const PruningRecord& record)
      : modules_(modules), record_(record) {}

  /// Modules are named by the strings in lists, and by the keys of objects.
  Json applied_to(const Json& settings) const {
    if (!settings.is_structured()) {
      return settings;
    }
    Json result(settings.type());
    for (const auto& [key, value] : settings.items()) {
      if (settings.is_object()) {
        for (const std::string& name : successors(key)) {
          // The keys are distinct, and `operator[]` would search all of them for each.
          result.get_ref<Json::object_t&>().emplace_back(name, applied_to(value));
        }
      } else if (value.is_string()) {
        const Json names = successors(value.get<std::string>());
        result.insert(result.end(), names.begin(), names.end());
      } else {
        result.push_back(applied_to(value));
      }
    }
    return result;
  }

 private:
  /// What selects in the pruned model the modules that `entry` selects in the source.
  std::vector<std::string> successors(const std::string& entry) const {
    if (!may_number_experts_.matches_start(entry)) {
      return {entry};
    }
    if (names_one_expert_.matches(entry)) {
      const std::optional<std::string> name = pruned_name(entry, record_);
      return name ? std::vector{*name} : std::vector<std::string>();
    }
    try {
      return selected_anew(entry);
    } catch (const Error& error) {
      fail("cannot tell which experts the quantization settings mean: ", error.what());
    }
  }

  std::vector<std::string> selected_anew(const std::string& entry) const {
    const auto matches = matcher(entry);
    std::vector<std::string> names;
    bool still_right = true;
    for (const std::string& module : modules_) {
      if (const std::optional<std::string> name = pruned_name(module, record_)) {
        const bool selected = matches(module);
        still_right &= selected == matches(*name);
        if (selected) {
          names.push_back(*name);
        }
      }
    }
    return still_right ? std::vector{entry} : names;
  }

  const std::set<std::string>& modules_;
  const PruningRecord& record_;
  NamePattern may_number_experts_{R"((.*[^_])?experts.*(\d|\?|\\d))"};
  NamePattern names_one_expert_{R"([\w.]*layers\.\d+\.[\w.]*experts\.\d+(\.[\w.*]*)?)"};
};

/// transformers and the serving engines read different keys, so a config may have several.
void set_expert_count(Json& config, const ModelConfig& model, int64_t count) {
  bool stated = false;
  for (const char* key : {"n_routed_experts", "num_experts", "num_local_experts"}) {
    if (config.contains(key)) {
      config[key] = count;
      stated = true;
    }
  }
  if (!stated) {
    const char* grouped_key = model.model_type == "qwen3_moe" ? "num_experts" : "num_local_experts";
    config[model.latent ? "n_routed_experts" : grouped_key] = count;
  }
}

}  // namespace

void write_pruned_configs(const std::filesystem::path& source, const std::set<std::string>& modules,
                          const PruningRecord& record, const std::filesystem::path& folder) {
  const Renumbering renumbering(modules, record);
  Json config = read_json(source / "config.json");
  set_expert_count(config, read_model_config(source), std::ssize(record.kept.begin()->second));
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (config.contains(key)) {
      config[key] = renumbering.applied_to(config[key]);
    }
  }
  write_json(folder / "config.json", config);
  if (const char* name = "hf_quant_config.json"; is_present(source / name)) {
    write_json(folder / name, renumbering.applied_to(read_json(source / name)));
  }
}

}  // namespace nybble
