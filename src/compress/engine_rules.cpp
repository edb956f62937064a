#include "compress/engine_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "core/error.h"
#include "format/name_pattern.h"

namespace nybble {
namespace {

constexpr std::string_view kRegex = "re:";

std::string leaf_of(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

bool globs(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_latent_projection(const std::string& leaf) {
  return leaf == "q_a_proj" || leaf == "q_b_proj" || leaf == "kv_a_proj_with_mqa" ||
         leaf == "kv_b_proj";
}

/// Whether `part` is a run of whole parts of `name`.
bool is_path_within(const std::string& part, const std::string& name) {
  return contains(std::string(".").append(name).append("."),
                  std::string(".").append(part).append("."));
}

/// SGLang knows no wildcard but the star, and tries the whole name and each of its parts.
bool sglang_globs(const std::string& pattern, const std::string& name) {
  if (pattern.find_first_of("?[") != std::string::npos) {
    return false;
  }
  for (size_t begin = 0; begin < name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    if (globs(pattern, name.substr(begin, end - begin))) {
      return true;
    }
    begin = end + 1;
  }
  return globs(pattern, name);
}

bool modelopt_ignores(const std::string& pattern, const std::string& module, ServingEngine engine) {
  const std::string built = engine_module(module, engine);
  const bool experts = built.ends_with(".experts");
  if (engine == ServingEngine::vllm) {
    // An entry that mentions one of a layer's experts covers them all. A fused module is also
    // matched by its parts.
    const std::string& part = experts ? built : module;
    return (experts && contains(pattern, built)) || contains(built, pattern) ||
           globs(pattern, built) || contains(part, pattern) || globs(pattern, part);
  }
  const std::string leaf = leaf_of(pattern);
  const bool in_every_layer = is_latent_projection(leaf) && contains(leaf_of(built), leaf);
  return in_every_layer || sglang_globs(pattern, built) ||
         (!experts && (is_path_within(pattern, built) || is_path_within(pattern, module)));
}

/// With compressed-tensors, engines ask about the first expert only.
std::string with_first_expert(const std::string& module) {
  const size_t experts = module.find(".experts.");
  return experts == std::string::npos ? module
                                      : module.substr(0, experts) + ".experts.0." + leaf_of(module);
}

bool has_prefix(const std::set<std::string>& names, const std::string& prefix) {
  const auto next = names.lower_bound(prefix);
  return next != names.end() && next->starts_with(prefix);
}

/// The widest parent of `module` that holds nothing quantized, or nothing.
std::string plain_parent(const std::string& module, const std::set<std::string>& quantized) {
  const std::string layers = "model.layers.";
  if (!module.starts_with(layers)) {
    return "";
  }
  for (size_t dot = module.find('.', layers.size()); dot != std::string::npos;
       dot = module.find('.', dot + 1)) {
    if (!has_prefix(quantized, module.substr(0, dot + 1))) {
      return module.substr(0, dot);
    }
  }
  return "";
}

/// SGLang applies a pattern that ends in one of latent attention's projections to every layer,
/// unless a star follows. The star also covers both engines' names for the fused projection.
std::string leaf_glob(const std::string& module) {
  const bool latent = is_latent_projection(leaf_of(module)) || module.ends_with("fused_qkv_a_proj");
  return latent ? module + "*" : module;
}

/// Without its dot, layer 1's pattern would cover layers 10 to 19.
std::string parent_glob(const std::string& parent) {
  const bool numbered = std::isdigit(static_cast<unsigned char>(parent.back())) != 0;
  return parent + (numbered ? ".*" : "*");
}

std::string parent_regex(const std::string& parent) {
  std::string pattern(kRegex);
  for (const char letter : parent + ".") {
    pattern += letter == '.' ? "\\." : std::string(1, letter);
  }
  return pattern + ".*";
}

}  // namespace

std::string_view engine_name(ServingEngine engine) {
  return engine == ServingEngine::sglang ? "SGLang" : "vLLM";
}

std::string fused_name(const std::string& module) {
  static const std::map<std::string, std::string> fused = {
      {"gate_proj", "gate_up_proj"},
      {"up_proj", "gate_up_proj"},
      {"q_proj", "qkv_proj"},
      {"k_proj", "qkv_proj"},
      {"v_proj", "qkv_proj"},
      {"q_a_proj", "fused_qkv_a_proj"},
      {"kv_a_proj_with_mqa", "fused_qkv_a_proj"},
      {"wk", "wk_weights_proj"},
      {"weights_proj", "wk_weights_proj"}};
  const size_t leaf = module.rfind('.') + 1;
  const auto found = fused.find(module.substr(leaf));
  return found == fused.end() ? module : module.substr(0, leaf) + found->second;
}

std::string engine_module(const std::string& module, ServingEngine engine) {
  if (const size_t experts = module.find(".experts."); experts != std::string::npos) {
    return module.substr(0, experts) + ".experts";
  }
  std::string fused = fused_name(module);
  if (engine == ServingEngine::vllm) {
    return fused;
  }
  if (fused.ends_with("wk_weights_proj")) {
    return module;
  }
  return fused.ends_with("fused_qkv_a_proj") ? fused + "_with_mqa" : fused;
}

bool is_never_quantized(const std::string& module, ServingEngine engine) {
  const std::string leaf = leaf_of(module);
  return leaf == "embed_tokens" || leaf == "gate" || leaf == "router" || leaf == "eh_proj" ||
         leaf == "weights_proj" || (leaf == "wk" && engine == ServingEngine::vllm);
}

struct PatternList::Regexes {
  std::map<size_t, NamePattern> by_index;
};

PatternList::PatternList(std::vector<std::string> patterns, Packing format)
    : patterns_(std::move(patterns)), format_(format) {
  Regexes regexes;
  for (size_t index = 0; index < patterns_.size(); ++index) {
    if (format_ == Packing::compressed_tensors && patterns_[index].starts_with(kRegex)) {
      try {
        regexes.by_index.emplace(index, patterns_[index].substr(kRegex.size()));
      } catch (const Error&) {
        unreadable_.push_back(patterns_[index]);
      }
    }
  }
  regexes_ = std::make_shared<const Regexes>(std::move(regexes));
}

bool PatternList::matches_regex(size_t index, const std::string& name) const {
  const auto found = regexes_->by_index.find(index);
  return found != regexes_->by_index.end() && found->second.matches_start(name);
}

std::optional<std::string> PatternList::meant_for(const std::string& module) const {
  for (size_t index = 0; index < patterns_.size(); ++index) {
    const std::string& pattern = patterns_[index];
    if (format_ == Packing::modelopt ? globs(pattern, module)
                                     : pattern == module || matches_regex(index, module)) {
      return pattern;
    }
  }
  return std::nullopt;
}

std::optional<std::string> PatternList::ignores(const std::string& module,
                                                ServingEngine engine) const {
  const std::string asked = with_first_expert(module);
  const std::string built = engine_module(module, engine);
  for (size_t index = 0; index < patterns_.size(); ++index) {
    const std::string& pattern = patterns_[index];
    bool covers = false;
    if (format_ == Packing::modelopt) {
      covers = modelopt_ignores(pattern, module, engine);
    } else if (pattern.starts_with(kRegex)) {
      covers = matches_regex(index, asked);
    } else {
      covers =
          asked == pattern || (engine == ServingEngine::sglang && asked.ends_with("." + pattern));
    }
    if (covers || (pattern == built && !built.ends_with(".experts"))) {
      return pattern;
    }
  }
  return std::nullopt;
}

std::vector<std::string> ignore_patterns(const std::set<std::string>& plain,
                                         const std::set<std::string>& quantized, Packing format) {
  std::set<std::string> patterns;
  for (const std::string& module : plain) {
    const std::string parent = plain_parent(module, quantized);
    if (format == Packing::compressed_tensors) {
      patterns.insert(parent.empty() ? module : parent_regex(parent));
    } else if (parent.empty()) {
      patterns.insert(leaf_glob(module));
      patterns.insert(leaf_glob(fused_name(module)));
    } else {
      patterns.insert(parent_glob(parent));
    }
  }
  return {patterns.begin(), patterns.end()};
}

}  // namespace nybble
