#include "nn/adapter_targets.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace nybble {
namespace {

bool is_target(const std::string& target, const std::string& name, Role role) {
  const bool attention = role == Role::attention;
  const bool experts = role == Role::routed_expert;
  const bool mlp = experts || role == Role::dense_mlp || role == Role::shared_expert;
  const std::map<std::string, bool> groups = {{"attention", attention},
                                              {"experts", experts},
                                              {"mlp", mlp},
                                              {"all-linear", attention || mlp}};
  if (const auto group = groups.find(target); group != groups.end()) {
    return group->second;
  }
  return name == target || name.ends_with(str(".", target));
}

}  // namespace

std::vector<LinearLayer> linear_layers(const TensorTable& table) {
  std::vector<LinearLayer> layers;
  for (size_t block = 0; block < table.blocks.size(); ++block) {
    for (const TensorSpec& tensor : table.blocks[block].tensors) {
      if (tensor.role == Role::embedding) {
        TensorSpec head = tensor;
        head.name = kHeadName;
        head.role = Role::head;
        layers.push_back({block, head});
      } else if (!tensor.is_vector() && tensor.role != Role::head) {
        layers.push_back({block, tensor});
      }
    }
  }
  return layers;
}

std::vector<LinearLayer> chosen_layers(const TensorTable& table, std::vector<std::string> targets) {
  if (targets.empty()) {
    targets = {"all-linear"};
  }
  const auto matches = [&](const std::string& target, const LinearLayer& layer) {
    return is_target(target, table.blocks[layer.block].prefix + layer.spec.name, layer.spec.role);
  };
  std::vector<LinearLayer> layers = linear_layers(table);
  for (const std::string& target : targets) {
    const auto found =
        std::ranges::find_if(layers, [&](const auto& layer) { return matches(target, layer); });
    require(found != layers.end(), "the adapter target '", target,
            "' matches no linear layer of this model: give --targets the end of a module's name, "
            "such as o_proj, or one of attention, mlp, experts and all-linear");
    require(found->spec.role != Role::indexer, "the adapter target '", target,
            "' is part of the indexer, which the loss sends no gradient to");
  }
  std::erase_if(layers, [&](const LinearLayer& layer) {
    return std::ranges::none_of(targets,
                                [&](const auto& target) { return matches(target, layer); });
  });
  return layers;
}

}  // namespace nybble
