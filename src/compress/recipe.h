#pragma once

#include <set>
#include <string>
#include <vector>

#include "models/inventory.h"

namespace nybble {

/// Layers that serving engines fuse into one product. They need one encoding and one global scale.
using FusedSet = std::vector<const UsedTensor*>;

/// The layers to round: the routed experts, or in a model that has none the decoder's attention and
/// MLPs; those that `also` matches; and whatever is fused with them. Those already in NVFP4 are
/// left out. A pattern that matches nothing is an error.
std::vector<FusedSet> choose_layers(const Inventory& inventory,
                                    const std::vector<std::string>& also);

/// Patterns for the `plain` modules that both SGLang's and vLLM's matching rules read as covering
/// those, under their fused names too, and none of the `quantized`.
std::vector<std::string> exclusion_patterns(const std::set<std::string>& plain,
                                            const std::set<std::string>& quantized);

}  // namespace nybble
