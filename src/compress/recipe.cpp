#include "compress/recipe.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "core/error.h"

namespace nybble {
namespace {

/// The module that a serving engine builds in place of this one, which may be itself.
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

/// Serving engines never quantize the embedding or a router.
bool can_round(const TensorSpec& spec) {
  return !spec.is_vector() && spec.role != Role::embedding && spec.role != Role::router;
}

/// Whether `pattern` is a run of whole parts of the module's name.
bool matches(const std::string& pattern, const std::string& module) {
  std::string glob = "*.";
  std::string name = ".";
  return ::fnmatch(glob.append(pattern).append(".*").c_str(),
                   name.append(module).append(".").c_str(), 0) == 0;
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
std::string leaf_pattern(const std::string& module) {
  const bool latent =
      module.ends_with("_a_proj") || module.ends_with("_b_proj") || module.ends_with("_with_mqa");
  return latent ? module + "*" : module;
}

}  // namespace

std::vector<FusedSet> choose_layers(const Inventory& inventory,
                                    const std::vector<std::string>& also) {
  const bool mixture = std::ranges::any_of(inventory.used, [](const UsedTensor& used) {
    return used.spec->role == Role::routed_expert;
  });
  std::set<std::string> chosen;
  std::set<std::string> unmatched(also.begin(), also.end());
  for (const UsedTensor& used : inventory.used) {
    const Role role = used.spec->role;
    if (mixture ? role == Role::routed_expert
                : role == Role::attention || role == Role::dense_mlp) {
      chosen.insert(fused_name(used.name));
    }
    for (const std::string& pattern : also) {
      if (can_round(*used.spec) && matches(pattern, used.name)) {
        chosen.insert(fused_name(used.name));
        unmatched.erase(pattern);
      }
    }
  }
  if (!unmatched.empty()) {
    fail("the pattern '", *unmatched.begin(), "' matches no layer that can be quantized: give ",
         "parts of a linear layer's name, such as o_proj or shared_experts (the embedding, a head ",
         "tied to it, the routers and the prediction layers always stay as they are)");
  }

  std::vector<FusedSet> sets;
  std::map<std::string, size_t> places;
  for (const UsedTensor& used : inventory.used) {
    const std::string fused = fused_name(used.name);
    if (chosen.contains(fused) && used.stored.encoding != Encoding::nvfp4) {
      const size_t place = places.try_emplace(fused, sets.size()).first->second;
      sets.resize(places.size());
      sets[place].push_back(&used);
    }
  }
  return sets;
}

std::vector<std::string> exclusion_patterns(const std::set<std::string>& plain,
                                            const std::set<std::string>& quantized) {
  std::set<std::string> patterns;
  for (const std::string& module : plain) {
    const std::string parent = plain_parent(module, quantized);
    if (parent.empty()) {
      patterns.insert(leaf_pattern(module));
      patterns.insert(leaf_pattern(fused_name(module)));
    } else {
      // Without its dot, layer 1's pattern would cover layers 10 to 19.
      const bool numbered = std::isdigit(static_cast<unsigned char>(parent.back())) != 0;
      patterns.insert(parent + (numbered ? ".*" : "*"));
    }
  }
  return {patterns.begin(), patterns.end()};
}

}  // namespace nybble
