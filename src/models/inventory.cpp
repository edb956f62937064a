#include "models/inventory.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_set>

#include "core/error.h"
#include "format/compare.h"

namespace nybble {
namespace {

constexpr size_t kProblemsShown = 3;

/// Why the model can do without a tensor, or nothing if it cannot be known to.
std::string reason_unused(const std::string& name, const TensorTable& table,
                          const std::unordered_set<std::string>& matrices) {
  for (const Spare& spare : table.spares) {
    if (name.starts_with(spare.prefix)) {
      return spare.reason;
    }
  }
  const size_t dot = name.rfind('.');
  const std::string owner = name.substr(0, dot);
  const std::string leaf = name.substr(dot + 1);
  if ((leaf == "input_scale" || leaf == "input_global_scale") && matrices.contains(owner)) {
    return "activation scales, which only 4-bit activations need";
  }
  static const std::set<std::string> of_cache = {"k_scale",      "v_scale",     "kv_scale",
                                                 "q_scale",      "k_bias",      "v_bias",
                                                 "k_zero_point", "v_zero_point"};
  if (of_cache.contains(leaf)) {
    return "scales for a quantized attention cache";
  }
  if (owner.ends_with("rotary_emb")) {
    return "rotary buffers, which config.json determines";
  }
  return "";
}

/// Why the model cannot run with a tensor that it does not read.
std::string_view reason_refused(const std::string& name) {
  if (name.ends_with(".pre_quant_scale") || name.find(".svdquant_") != std::string::npos) {
    return "layers that rescale their inputs (AWQ, SmoothQuant, SVDQuant) are not supported";
  }
  if (name.ends_with(".weight_zero_point")) {
    return "weights with zero points are not supported";
  }
  for (const char* place : {"_input.", "_output.", "_q_attn.", "_k_cache."}) {
    if (name.find(place) != std::string::npos) {
      return "rotations at run time (compressed-tensors' transforms) are not supported";
    }
  }
  return "the model in config.json has no such tensor";
}

/// transformers unties a stored head that differs from the embedding, and other engines ignore it.
bool is_diverged_head(const StoredTensor& tensor, const Checkpoint& checkpoint) {
  const StoredTensor* embedding = checkpoint.find("model.embed_tokens.weight");
  if (tensor.name != "lm_head.weight" || embedding == nullptr || !tensor.float_encoding()) {
    return false;
  }
  if (tensor.dtype != embedding->dtype) {
    return embedding->float_encoding() &&
           !is_rounded_copy(tensor.as_matrix(), embedding->as_matrix());
  }
  return tensor.shape != embedding->shape ||
         std::memcmp(tensor.data, embedding->data, tensor.bytes()) != 0;
}

StoredMatrix locate(const Checkpoint& checkpoint, const std::string& name, const TensorSpec& spec) {
  if (!spec.is_vector()) {
    return checkpoint.locate_matrix(name, spec.shape);
  }
  const StoredTensor& tensor = checkpoint.locate_vector(name, spec.shape.cols);
  return {.encoding = tensor.as_matrix().encoding, .weight = &tensor};
}

bool holds_only_new_spares(const std::filesystem::path& file, const Checkpoint& checkpoint,
                           const TensorTable& table) {
  const auto is_new_spare = [&](const auto& entry) {
    return checkpoint.find(entry.first) == nullptr &&
           std::ranges::any_of(table.spares, [&](const Spare& spare) {
             return entry.first.starts_with(spare.prefix);
           });
  };
  try {
    return file.extension() == ".safetensors" &&
           std::ranges::all_of(SafetensorsFile(file).tensors(), is_new_spare);
  } catch (const Error&) {
    return false;  // the model does not need it, and it is reported as unrelated
  }
}

}  // namespace

void include_unlisted_spares(Checkpoint& checkpoint, const TensorTable& table) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoint.folder())) {
    names.insert(entry.path().filename().string());
  }
  for (const std::string& name : checkpoint.files()) {
    names.erase(name);
  }
  for (const std::string& name : names) {
    if (!name.starts_with('.') &&
        holds_only_new_spares(checkpoint.folder() / name, checkpoint, table)) {
      checkpoint.include(name);
    }
  }
}

void Inventory::require_sound() const {
  std::string message;
  for (size_t i = 0; i < std::min(problems.size(), kProblemsShown); ++i) {
    message += str(i == 0 ? "" : "\n", problems[i]);
  }
  if (problems.size() > kProblemsShown) {
    message += str("\n(and ", problems.size() - kProblemsShown, " more problems)");
  }
  require(problems.empty(), message);
}

Inventory take_inventory(const Checkpoint& checkpoint, const TensorTable& table) {
  Inventory inventory;
  std::unordered_set<const StoredTensor*> read;
  std::unordered_set<std::string> matrices;
  std::unordered_set<std::string> faulty;
  for (const BlockSpec& block : table.blocks) {
    for (const TensorSpec& spec : block.tensors) {
      for (int64_t expert = 0; expert < spec.count; ++expert) {
        const std::string name = block.full_name(spec, expert);
        try {
          inventory.used.push_back({name, &spec, locate(checkpoint, name, spec)});
        } catch (const Error& error) {
          inventory.problems.emplace_back(error.what());
          faulty.insert(name);
          continue;
        }
        const std::vector<const StoredTensor*> tensors = inventory.used.back().stored.tensors();
        read.insert(tensors.begin(), tensors.end());
        matrices.insert(name);
      }
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const bool reported = faulty.contains(name) || faulty.contains(name.substr(0, name.rfind('.')));
    if (read.contains(&tensor) || reported) {
      continue;
    }
    const std::string reason = reason_unused(name, table, matrices);
    const std::string file = tensor.file->path().string();
    if (tensor.size() == 0) {
      inventory.unused.push_back({&tensor, "empty tensors"});
    } else if (reason.empty()) {
      inventory.problems.push_back(
          str(file, ": ", name, " is ", tensor.description(), ", and ", reason_refused(name)));
    } else if (is_diverged_head(tensor, checkpoint)) {
      inventory.problems.push_back(
          str(file, ": ", name, " differs from the embedding that config.json ties it to: set ",
              "tie_word_embeddings to false, or remove the tensor"));
    } else {
      inventory.unused.push_back({&tensor, reason});
    }
  }
  return inventory;
}

void check_inventory(const Checkpoint& checkpoint, const TensorTable& table) {
  take_inventory(checkpoint, table).require_sound();
}

}  // namespace nybble
