#include "compress/model_files.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "format/files.h"
#include "models/inventory.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplates = "additional_chat_templates";

bool holds_weights(const std::string& name) {
  static const std::set<std::string> extensions = {
      ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ckpt"};
  return extensions.contains(fs::path(name).extension().string()) || name.ends_with(".index.json");
}

}  // namespace

Checkpoint open_source(const fs::path& folder, const TensorTable& table) {
  Checkpoint checkpoint(folder);
  include_unlisted_spares(checkpoint, table);
  return checkpoint;
}

OtherFiles list_other_files(const Checkpoint& checkpoint) {
  std::set<std::string> known(checkpoint.files().begin(), checkpoint.files().end());
  known.insert({"config.json", "model.safetensors.index.json"});
  known.insert({"run.json", "metrics.jsonl", "options.toml", "report.html"});  // of distill's run
  OtherFiles files;
  for (const auto& entry : fs::directory_iterator(checkpoint.folder())) {
    const std::string name = entry.path().filename().string();
    if (known.contains(name) || name.starts_with('.') || name.starts_with("nybble-")) {
      continue;
    }
    const bool companion = entry.is_directory() ? name == kTemplates : !holds_weights(name);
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

}  // namespace nybble
