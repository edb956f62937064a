#include "compress/quantization_config.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "format/settings.h"

namespace nybble {

QuantizationConfig::QuantizationConfig(const std::filesystem::path& folder) {
  const Settings settings = Settings(folder / "config.json").object("quantization_config");
  const std::filesystem::path summary_file = folder / "hf_quant_config.json";
  const std::string method = settings.text("quant_method", "");
  if (method == "compressed-tensors") {
    read_compressed_tensors(settings);
  } else if (method.starts_with("modelopt") ||
             (method.empty() && (settings.has("quant_algo") || is_present(summary_file)))) {
    read_modelopt(settings, summary_file);
  } else {
    understood_ = method.empty();
  }
}

void QuantizationConfig::read_modelopt(const Settings& settings,
                                       const std::filesystem::path& summary_file) {
  format_ = Packing::modelopt;
  std::string algorithm = settings.text("quant_algo", "");
  std::vector<std::string> patterns = settings.texts("ignore");
  if (is_present(summary_file)) {
    const Settings summary = Settings(summary_file).object("quantization");
    const std::vector<std::string> excluded = summary.texts("exclude_modules");
    if (algorithm.empty()) {
      algorithm = summary.text("quant_algo", "");
      patterns = excluded;
    }
    std::vector<std::string> differences;
    std::ranges::set_symmetric_difference(std::set(patterns.begin(), patterns.end()),
                                          std::set(excluded.begin(), excluded.end()),
                                          std::back_inserter(differences));
    // Patterns for what is never quantized make no difference.
    std::erase_if(differences, [](const std::string& pattern) {
      return is_never_quantized(pattern, ServingEngine::sglang);
    });
    if (!differences.empty()) {
      faults_.push_back(str("'", differences.front(), "' is in only one of the ignore lists of ",
                            "config.json and hf_quant_config.json, and engines may read either"));
    }
  }
  understood_ = algorithm == "NVFP4" || algorithm == "W4A16_NVFP4";
  groups_.push_back(
      {.targets = {{}, format_}, .packing = format_, .quantizes_inputs = algorithm == "NVFP4"});
  ignored_.emplace(patterns, format_);
}

void QuantizationConfig::read_compressed_tensors(const Settings& settings) {
  format_ = Packing::compressed_tensors;
  ignored_.emplace(settings.texts("ignore"), format_);
  for (const std::string& pattern : ignored_->unreadable()) {
    faults_.push_back(
        str("the ignore pattern '", pattern, "' could not be read as a regular expression"));
  }
  const Settings groups = settings.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Settings group = groups.object(name);
    const Settings weights = group.object("weights");
    const int64_t bits = weights.text("type", "") == "float" ? weights.integer("num_bits", 0) : 0;
    const bool nvfp4 = bits == 4 && weights.integer("group_size", 0, -1) == kNvfp4Block;
    understood_ = understood_ && (nvfp4 || bits == 8);
    const std::vector<std::string> targets = group.texts("targets");
    groups_.push_back({.targets = {targets, format_},
                       .every_linear = std::ranges::count(targets, "Linear") > 0,
                       .packing = nvfp4 ? format_ : Packing::fp8,
                       .quantizes_inputs = group.has("input_activations")});
  }
}

const QuantizationConfig::Group* QuantizationConfig::group_of(const std::string& module) const {
  for (const Group& group : groups_) {
    if (group.targets.meant_for(module)) {
      return &group;
    }
  }
  // With compressed-tensors, engines quantize a head only if a target names it.
  if (format_ == Packing::compressed_tensors && module.ends_with("head")) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(groups_, &Group::every_linear);
  return found == groups_.end() ? nullptr : &*found;
}

Expectation QuantizationConfig::expected(const std::string& module, ServingEngine engine) const {
  if (!ignored_ || is_never_quantized(module, engine)) {
    return {};
  }
  if (const std::optional<std::string> pattern = ignored_->ignores(module, engine)) {
    return {.ignored_by = *pattern};
  }
  const Group* group = group_of(module);
  return {.packing = group != nullptr ? group->packing : Packing::plain};
}

Packing QuantizationConfig::meant_for(const std::string& module) const {
  const Group* group = group_of(module);
  return group == nullptr || (ignored_ && ignored_->meant_for(module)) ? Packing::plain
                                                                       : group->packing;
}

bool QuantizationConfig::quantizes_inputs(const std::string& module) const {
  const Group* group = group_of(module);
  return group != nullptr && group->quantizes_inputs;
}

}  // namespace nybble
