#include "compress/inspect.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>

#include "compress/model_files.h"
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

std::string_view packing_name(Packing packing) {
  constexpr std::array<std::string_view, 3> kNames = {"plain", "modelopt", "compressed-tensors"};
  return kNames[static_cast<size_t>(packing)];
}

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
                     {"encoding", encoding_name(encoding)},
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
bool check_scales(const Checkpoint& checkpoint, Inventory& inventory) {
  int64_t bytes = 0;
  for (const UsedTensor& used : inventory.used) {
    bytes += used.stored.block_scales == nullptr ? 0 : used.stored.block_scales->bytes();
  }
  if (bytes > kScaleBytesChecked) {
    return false;
  }
  for (const UsedTensor& used : inventory.used) {
    if (used.stored.block_scales != nullptr) {
      try {
        checkpoint.matrix(used.name, used.spec->shape);
      } catch (const Error& error) {
        inventory.problems.emplace_back(error.what());
      }
      used.stored.block_scales->release();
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

std::string inspect_checkpoint(const std::filesystem::path& folder) {
  const ModelConfig config = read_model_config(folder);
  const TensorTable table = tensor_table(config);
  std::optional<Checkpoint> checkpoint;
  Inventory inventory;
  try {
    inventory = take_inventory(checkpoint.emplace(folder), table);
  } catch (const Error& error) {
    inventory.problems.emplace_back(error.what());
  }

  Json report = describe_model(config, table);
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
      checkpoint ? list_other_files(*checkpoint, table).unrelated : std::vector<std::string>();
  report["scales_checked"] = checkpoint && check_scales(*checkpoint, inventory);
  report["problem_count"] = inventory.problems.size();
  inventory.problems.resize(std::min(inventory.problems.size(), kProblemsListed));
  report["problems"] = inventory.problems;
  return json_text(report);
}

}  // namespace nybble
