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

std::vector<SavedLayer> saved_layers(const TensorTable& table, const AdapterFile& file,
                                     const std::string& what) {
  require(!file.entries().empty(), what, " holds no tensors");
  std::map<std::string, size_t> unplaced;
  for (size_t index = 0; index < file.entries().size(); ++index) {
    unplaced[file.entries()[index].module] = index;
  }

  std::vector<SavedLayer> layers;
  for (const auto& [block, layer] : linear_layers(table)) {
    const BlockSpec& spec = table.blocks[block];
    auto first = unplaced.end();
    for (int64_t expert = 0; expert < layer.count && first == unplaced.end(); ++expert) {
      first = unplaced.find(spec.full_name(layer, expert));
    }
    if (first == unplaced.end()) {
      continue;
    }
    const LoraEntry& lead = file.entries()[first->second];
    layers.push_back({{block, layer}, {}});
    for (int64_t expert = 0; expert < layer.count; ++expert) {
      const std::string module = spec.full_name(layer, expert);
      const auto place = unplaced.extract(module);
      require(!place.empty(), what, " has ", lead.module, " but not ", module,
              ": it must cover all of a layer's ", layer.count, " experts");
      const LoraEntry& entry = file.entries()[place.mapped()];
      require(entry.shape == layer.shape, what, " is for another model: its ", module, " is ",
              entry.shape, ", and this model's is ", layer.shape);
      require(entry.rank == lead.rank && entry.scale == lead.scale, what, " gives ", module,
              " another rank or alpha than ", lead.module, ": a layer's experts must agree");
      layers.back().entries.push_back(place.mapped());
    }
  }
  if (!unplaced.empty()) {
    fail(what, " does not fit this model: ", unplaced.size(), " of its layers have no place, ",
         unplaced.begin()->first, " among them");
  }
  return layers;
}

}  // namespace nybble
