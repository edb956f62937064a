#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "compress/engine_rules.h"
#include "models/inventory.h"

namespace nybble {

/// Which layers become NVFP4. Each holds those before it.
enum class Recipe : uint8_t {
  none,
  routed,         ///< the routed experts
  routed_shared,  ///< and the shared experts
  mlp,            ///< and dense MLPs
  all,            ///< and attention, but for kv_b_proj and the indexer
  automatic,      ///< `routed` in a mixture, and `all` in a dense model
};

/// From "none", "routed", "routed-shared", "mlp", "all" or "auto".
Recipe recipe_named(std::string_view name);
std::string_view recipe_name(Recipe recipe);

/// What `automatic` stands for in this model. A recipe for experts that it lacks is an error.
Recipe resolve_recipe(Recipe recipe, const Inventory& inventory);

/// Layers that serving engines fuse into one product. They need one encoding and one global scale.
using FusedSet = std::vector<const UsedTensor*>;

/// The layers that the output holds in NVFP4, in the table's order: a resolved recipe's, those that
/// `also` matches, whatever engines build into one module with those, and any that are NVFP4
/// already. A pattern that matches nothing is an error.
std::vector<FusedSet> choose_layers(const Inventory& inventory, Recipe recipe,
                                    const std::vector<std::string>& also);

}  // namespace nybble
