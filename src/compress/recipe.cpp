#include "compress/recipe.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/error.h"

namespace nybble {
namespace {

constexpr std::array<std::string_view, 6> kRecipeNames = {"none", "routed", "routed-shared",
                                                          "mlp",  "all",    "auto"};

/// Serving engines never quantize the embedding or a router.
bool can_round(const TensorSpec& spec) {
  return !spec.is_vector() && spec.role != Role::embedding && spec.role != Role::router;
}

/// SGLang cannot split an NVFP4 kv_b_proj into its absorbed products.
bool covers(Recipe recipe, const TensorSpec& spec) {
  const Role role = spec.role;
  return (role == Role::routed_expert && recipe >= Recipe::routed) ||
         (role == Role::shared_expert && recipe >= Recipe::routed_shared) ||
         (role == Role::dense_mlp && recipe >= Recipe::mlp) ||
         (role == Role::attention && recipe >= Recipe::all && !spec.name.ends_with("kv_b_proj"));
}

/// Whether `pattern` is a run of whole parts of the module's name.
bool matches(const std::string& pattern, const std::string& module) {
  std::string glob = "*.";
  std::string name = ".";
  return ::fnmatch(glob.append(pattern).append(".*").c_str(),
                   name.append(module).append(".").c_str(), 0) == 0;
}

/// vLLM fuses all that SGLang does.
std::string module_of(const UsedTensor& used) {
  return engine_module(used.name, ServingEngine::vllm);
}

}  // namespace

Recipe recipe_named(std::string_view name) {
  const auto* found = std::ranges::find(kRecipeNames, name);
  require(found != kRecipeNames.end(), "recipe is '", name,
          "': choose auto, routed, routed-shared, mlp, all or none");
  return static_cast<Recipe>(found - kRecipeNames.begin());
}

std::string_view recipe_name(Recipe recipe) {
  return kRecipeNames[static_cast<size_t>(recipe)];
}

Recipe resolve_recipe(Recipe recipe, const Inventory& inventory) {
  const auto has = [&](Role role) {
    return std::ranges::any_of(inventory.used,
                               [&](const UsedTensor& used) { return used.spec->role == role; });
  };
  const Recipe usual = has(Role::routed_expert) ? Recipe::routed : Recipe::all;
  const bool shared = recipe == Recipe::routed_shared;
  if ((shared || recipe == Recipe::routed) &&
      !has(shared ? Role::shared_expert : Role::routed_expert)) {
    fail("the recipe '", recipe_name(recipe), "' needs ", shared ? "shared" : "routed",
         " experts, and this model has none: its usual recipe is '", recipe_name(usual), "'");
  }
  return recipe == Recipe::automatic ? usual : recipe;
}

std::vector<FusedSet> choose_layers(const Inventory& inventory, Recipe recipe,
                                    const std::vector<std::string>& also) {
  std::set<std::string> chosen;
  std::set<std::string> unmatched(also.begin(), also.end());
  for (const UsedTensor& used : inventory.used) {
    if (covers(recipe, *used.spec)) {
      chosen.insert(module_of(used));
    }
    for (const std::string& pattern : also) {
      if (can_round(*used.spec) && matches(pattern, used.name)) {
        chosen.insert(module_of(used));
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
    if (chosen.contains(module_of(used)) || used.stored.encoding == Encoding::nvfp4) {
      const size_t place = places.try_emplace(fused_name(used.name), sets.size()).first->second;
      sets.resize(places.size());
      sets[place].push_back(&used);
    }
  }
  return sets;
}

}  // namespace nybble
