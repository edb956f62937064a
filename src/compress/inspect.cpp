#include "compress/inspect.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <tuple>

#include "compress/engine_checks.h"
#include "compress/model_files.h"
#include "compress/nvfp4_export.h"
#include "compress/tensor_names.h"
#include "core/error.h"
#include "format/codecs.h"
#include "format/json.h"
#include "models/config.h"
#include "models/family.h"
#include "models/inventory.h"

namespace nybble {
namespace {

constexpr size_t kProblemsListed = 20;

/// Beyond this many bytes of block scales, a look at a checkpoint would no longer be quick.
constexpr int64_t kScaleBytesChecked = int64_t{2} << 30;

struct Tally {
  int64_t tensors = 0;
  int64_t parameters = 0;
  int64_t bytes = 0;
  std::string example;
};

Json describe_model(const ModelConfig& config, const TensorTable& table) {
  int64_t parameters = 0;
  int64_t active = 0;
  for (const BlockSpec& block : table.blocks) {
    for (const TensorSpec& spec : block.tensors) {
      parameters += spec.shape.size() * spec.count;
      active +=
          spec.shape.size() * (spec.role == Role::routed_expert ? config.mixture.rule.top_k : 1);
    }
  }
  const bool mixture = std::ranges::count(config.mixture.layers, true) > 0;
  return {{"model_type", config.model_type},
          {"layers", config.layers},
          {"prediction_layers", config.prediction_layers},
          {"hidden_size", config.hidden},
          {"heads", config.heads},
          {"vocabulary", config.vocabulary},
          {"max_positions", config.max_positions},
          {"experts", mixture ? config.mixture.experts : 0},
          {"experts_per_token", mixture ? config.mixture.rule.top_k : 0},
          {"parameters", parameters},
          {"active_parameters", active}};
}

Json describe_parts(const Inventory& inventory) {
  std::map<std::tuple<Role, Encoding, Packing>, Tally> tallies;
  for (const UsedTensor& used : inventory.used) {
    Tally& tally = tallies[{used.spec->role, used.stored.encoding, used.stored.packing}];
    tally.parameters += used.spec->shape.size();
    for (const StoredTensor* tensor : used.stored.tensors()) {
      tally.tensors += 1;
      tally.bytes += tensor->bytes();
    }
  }
  Json parts = Json::array();
  for (const auto& [key, tally] : tallies) {
    const auto [role, encoding, packing] = key;
    parts.push_back({{"role", role_name(role)},
                     {"encoding", packing == Packing::fp8 ? "fp8" : encoding_name(encoding)},
                     {"packing", packing_name(packing)},
                     {"tensors", tally.tensors},
                     {"parameters", tally.parameters},
                     {"bytes", tally.bytes}});
  }
  return parts;
}

Json describe_unused(const Inventory& inventory) {
  std::map<std::string, Tally> tallies;
  for (const auto& [tensor, reason] : inventory.unused) {
    Tally& tally = tallies.try_emplace(reason, Tally{.example = tensor->name}).first->second;
    tally.tensors += 1;
    tally.bytes += tensor->bytes();
  }
  Json unused = Json::array();
  for (const auto& [reason, tally] : tallies) {
    unused.push_back({{"reason", reason},
                      {"tensors", tally.tensors},
                      {"bytes", tally.bytes},
                      {"example", tally.example}});
  }
  return unused;
}

/// Adds invalid NVFP4 scales to the problems. False if there are too many to read.
bool check_scales(const Checkpoint& checkpoint, bool all, std::vector<std::string>& problems) {
  std::vector<const StoredTensor*> weights;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.dtype == "U8" && module_of_weight(tensor)) {
      weights.push_back(&tensor);
      bytes += 2 * tensor.bytes() / kNvfp4Block;
    }
  }
  if (!all && bytes > kScaleBytesChecked) {
    return false;
  }
  const std::set<std::string> known(problems.begin(), problems.end());
  for (const StoredTensor* weight : weights) {
    const std::string module = weight->name.substr(0, weight->name.rfind('.'));
    try {
      checkpoint.matrix(module, {weight->shape[0], 2 * weight->shape[1]});
    } catch (const Error& error) {
      if (!known.contains(error.what())) {
        problems.emplace_back(error.what());
      }
    }
    if (const StoredTensor* scales = checkpoint.find(module + ".weight_scale")) {
      scales->release();
    }
  }
  return true;
}

}  // namespace

std::string_view role_name(Role role) {
  switch (role) {
    case Role::embedding:
      return "embedding";
    case Role::head:
      return "head";
    case Role::attention:
      return "attention";
    case Role::indexer:
      return "indexer";
    case Role::dense_mlp:
      return "dense_mlp";
    case Role::router:
      return "router";
    case Role::shared_expert:
      return "shared_expert";
    case Role::routed_expert:
      return "routed_expert";
    case Role::gain:
      return "norm";
    case Role::bias:
      break;
  }
  return "bias";
}

std::string inspect_checkpoint(const std::filesystem::path& folder, bool all_scales) {
  Json report = Json::object();
  Inventory inventory;
  std::optional<TensorTable> table;
  try {
    const ModelConfig config = read_model_config(folder);
    report = describe_model(config, table.emplace(tensor_table(config)));
  } catch (const Error& error) {
    inventory.problems.emplace_back(error.what());
  }
  std::optional<Checkpoint> checkpoint;
  try {
    checkpoint.emplace(folder);
  } catch (const Error& error) {
    if (!table) {
      fail(inventory.problems.front());
    }
    inventory.problems.emplace_back(error.what());
  }
  if (checkpoint && table) {
    inventory = take_inventory(*checkpoint, *table);
  }

  int64_t bytes = 0;
  if (checkpoint) {
    for (const auto& [name, tensor] : checkpoint->tensors()) {
      bytes += tensor.bytes();
    }
  }
  report["files"] = checkpoint ? checkpoint->files().size() : 0;
  report["tensors"] = checkpoint ? checkpoint->tensors().size() : 0;
  report["checkpoint_bytes"] = bytes;
  report["parts"] = describe_parts(inventory);
  report["unused"] = describe_unused(inventory);
  report["unread_files"] =
      checkpoint ? list_other_files(*checkpoint).unrelated : std::vector<std::string>();
  report["scales_checked"] =
      checkpoint && check_scales(*checkpoint, all_scales, inventory.problems);
  report["problem_count"] = inventory.problems.size();
  inventory.problems.resize(std::min(inventory.problems.size(), kProblemsListed));
  report["problems"] = inventory.problems;
  report["engine_problems"] = describe_findings(
      check_for_engines(folder, checkpoint ? &*checkpoint : nullptr, table ? &*table : nullptr));
  return json_text(report);
}

}  // namespace nybble
