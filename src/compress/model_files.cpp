#include "compress/model_files.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>

#include "core/encoding.h"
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

/// Settings or a template as plain UTF-8, the only form that transformers reads. Nothing for a file
/// that is that already, is of another kind, or is damaged.
std::optional<std::string> recoded(const fs::path& file) {
  std::string start(4, ' ');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  if ((file.extension() != ".json" && file.extension() != ".jinja") || !needs_recoding(start)) {
    return std::nullopt;
  }
  try {
    return as_utf8(MappedFile(file).text(), file.string());
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// The standard library's copy reports a full disk as an input/output error of the source.
void copy_whole(const fs::path& from, const fs::path& to) {
  if (fs::is_directory(from)) {
    make_folder(to);
    for (const auto& entry : fs::directory_iterator(from)) {
      copy_whole(entry.path(), to / entry.path().filename());
    }
    return;
  }
  require(fs::is_regular_file(from), "cannot copy ", from.string(), ": it is not a file");
  if (const std::optional<std::string> text = recoded(from)) {
    write_text(to, *text);
    return;
  }
  std::ifstream input(from, std::ios::binary);
  OutputFile output(to);
  std::string block(size_t{1} << 20, '\0');
  for (int64_t done = 0; input; done += input.gcount()) {
    input.read(block.data(), std::ssize(block));
    output.write_at(done, block.data(), input.gcount());
  }
  require(input.eof(), "cannot read ", from.string());
  output.commit();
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
    const bool companion =
        entry.is_directory() ? name == kTemplates : entry.is_regular_file() && !holds_weights(name);
    if (companion && name.starts_with("tokenizer.")) {
      const MappedFile present(entry.path());  // A Git LFS pointer would spoil the copy too.
    }
    (companion ? files.companions : files.unrelated).push_back(name);
  }
  std::ranges::sort(files.companions);
  std::ranges::sort(files.unrelated);
  return files;
}

void copy_files(const fs::path& from, const std::vector<std::string>& names, const fs::path& to) {
  for (const std::string& name : names) {
    copy_whole(from / name, to / name);
  }
}

}  // namespace nybble
