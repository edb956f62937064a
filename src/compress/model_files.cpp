#include "compress/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "format/files.h"
#include "format/json.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplates = "additional_chat_templates";

bool holds_weights(const std::string& name) {
  static const std::set<std::string> extensions = {
      ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ckpt"};
  return extensions.contains(fs::path(name).extension().string()) || name.ends_with(".index.json");
}

/// Some checkpoints keep their prediction layer in a file that the index does not list.
bool holds_only_spares(const fs::path& file, const TensorTable& table) {
  const auto is_spare = [&](const auto& entry) {
    return std::ranges::any_of(
        table.spares, [&](const Spare& spare) { return entry.first.starts_with(spare.prefix); });
  };
  try {
    return file.extension() == ".safetensors" &&
           std::ranges::all_of(SafetensorsFile(file).tensors(), is_spare);
  } catch (const Error&) {
    return false;  // the model does not need it, and it is reported as unrelated
  }
}

}  // namespace

OtherFiles list_other_files(const Checkpoint& checkpoint, const TensorTable& table) {
  std::set<std::string> known(checkpoint.files().begin(), checkpoint.files().end());
  known.insert({"config.json", "hf_quant_config.json", "model.safetensors.index.json"});
  OtherFiles files;
  for (const auto& entry : fs::directory_iterator(checkpoint.folder())) {
    const std::string name = entry.path().filename().string();
    if (known.contains(name) || name.starts_with('.')) {
      continue;
    }
    const bool companion = entry.is_directory()
                               ? name == kTemplates
                               : !holds_weights(name) || holds_only_spares(entry.path(), table);
    (companion ? files.companions : files.unrelated).push_back(name);
  }
  std::ranges::sort(files.companions);
  std::ranges::sort(files.unrelated);
  return files;
}

void copy_files(const fs::path& from, const std::vector<std::string>& names, const fs::path& to) {
  for (const std::string& name : names) {
    std::error_code error;
    fs::copy(from / name, to / name, fs::copy_options::recursive, error);
    require(!error, "cannot copy ", (from / name).string(), ": ", error.message());
  }
}

void write_modelopt_configs(const fs::path& source, const std::vector<std::string>& exclusions,
                            const fs::path& folder) {
  // Loaders take the producer's name for the format's.
  const Json producer = {{"name", "modelopt"}, {"version", "0.49.0+nybble"}};
  const Json scheme = {
      {"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", kNvfp4Block}};
  const Json group = {
      {"input_activations", scheme}, {"weights", scheme}, {"targets", Json::array({"Linear"})}};
  Json settings = {{"config_groups", {{"group_0", group}}},
                   {"ignore", exclusions},
                   {"quant_algo", "NVFP4"},
                   {"producer", producer},
                   {"quant_method", "modelopt"}};
  Json summary = {{"quant_algo", "NVFP4"},
                  {"kv_cache_quant_algo", nullptr},
                  {"group_size", kNvfp4Block},
                  {"exclude_modules", exclusions}};

  Json config = read_json(source / "config.json");
  const Json::json_pointer cache("/quantization_config/kv_cache_scheme");
  if (config.contains(cache / "num_bits") && config[cache / "num_bits"] == 8) {
    settings["kv_cache_scheme"] = config[cache];
    summary["kv_cache_quant_algo"] = "FP8";
  }
  config["quantization_config"] = settings;
  write_json(folder / "config.json", config);
  write_json(folder / "hf_quant_config.json", {{"producer", producer}, {"quantization", summary}});
}

}  // namespace nybble
