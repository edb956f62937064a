#include "format/shards.h"

#include <algorithm>
#include <climits>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/json.h"
#include "format/limits.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// An index has up to millions of keys, and `Json` searches them all as each is added.
using IndexJson = nlohmann::json;

[[noreturn]] void explain_absent_weights(const fs::path& folder) {
  std::map<fs::path, std::string> examples;  // of a file's name, by its extension
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    require(name != "adapter_config.json", folder.string(), " is an adapter, not a model");
    examples[name.extension()] = std::max(examples[name.extension()], name.string());
  }
  const std::string lack = str(folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile);
  if (examples.contains(".safetensors")) {
    fail(lack, ", but has ", examples[".safetensors"],
         ": download the index, or give a lone file the first name");
  }
  for (const char* other : {".gguf", ".pth", ".pt", ".bin"}) {
    if (examples.contains(other)) {
      fail(folder.string(), " holds ", examples[other], ", and nybble reads only safetensors");
    }
  }
  fail(lack, ": its download is unfinished, or its weights are in another format");
}

/// By name alone: the files of a Hugging Face cache are links that lead out of their folder.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::find(name.begin(), name.end(), "..") == name.end();
}

/// Each tensor's name, and its file's.
std::vector<std::pair<std::string, std::string>> read_index(const fs::path& file) {
  const std::string lead = file.string() + " is not a valid index";
  const Json whole = read_json(file);
  const auto map = whole.find("weight_map");
  require(map != whole.end() && map->is_object(), lead, ": it needs a \"weight_map\" object");
  require(std::ssize(*map) <= kMostTensors, file.string(), " lists ", map->size(),
          " tensors, and the limit is ", kMostTensors);
  std::vector<std::pair<std::string, std::string>> places;
  places.reserve(map->size());
  for (const auto& [tensor, shard] : map->get_ref<const Json::object_t&>()) {
    require(std::ssize(tensor) <= kLongestTensorName, lead, ": a tensor's name has ", tensor.size(),
            " bytes, and the limit is ", kLongestTensorName);
    require(shard.is_string() && shard.get_ref<const std::string&>().size() < PATH_MAX, lead,
            ": the place of ", tensor, " is not a file's name");
    places.emplace_back(tensor, shard.get<std::string>());
  }
  return places;
}

}  // namespace

ShardList list_shards(const fs::path& folder) {
  std::error_code ignored;
  require(fs::is_directory(folder, ignored), folder.string(), " is not a folder");
  if (is_present(folder / kSingleFile)) {
    return {.files = {kSingleFile}};
  }
  if (!is_present(folder / kIndexFile)) {
    explain_absent_weights(folder);
  }
  const std::string index = (folder / kIndexFile).string();
  ShardList list{.promised = read_index(index)};
  std::map<std::string, std::string_view> examples;  // of a tensor, by file
  for (const auto& [tensor, file] : list.promised) {
    examples.try_emplace(file, tensor);
    require(std::ssize(examples) <= kMostShards, index, " names more files than the limit of ",
            kMostShards);
  }
  for (const auto& [file, tensor] : examples) {
    // Quoted as JSON, since a zero byte would end the message.
    require(stays_inside(file), index, " puts ", tensor, " in ", Json(file).dump(),
            ", which is outside the model's folder");
    require(is_present(folder / file), (folder / file).string(), " is missing: the index expects ",
            tensor, " there");
    list.files.push_back(file);
  }
  return list;
}

ShardWriter::ShardWriter(fs::path folder, const std::vector<std::vector<TensorHeader>>& modules,
                         ShardOptions options, Unfinished unfinished)
    : folder_(std::move(folder)),
      options_(options),
      unfinished_(unfinished),
      shards_(1),
      first_modules_{0} {
  int64_t filled = 0;
  for (size_t index = 0; index < modules.size(); ++index) {
    const std::vector<TensorHeader>& module = modules[index];
    int64_t bytes = 0;
    for (const TensorHeader& tensor : module) {
      bytes += tensor.bytes();
    }
    if (filled > 0 && bytes > 0 && filled + bytes > options_.shard_bytes) {
      shards_.emplace_back();
      first_modules_.push_back(index);
      filled = 0;
    }
    shards_.back().insert(shards_.back().end(), module.begin(), module.end());
    filled += bytes;
    total_bytes_ += bytes;
  }
  first_modules_.push_back(modules.size());
  require(shard_count() <= kMostShards, "the weights would fill ", shard_count(),
          " files, and the limit is ", kMostShards, ": make the shards larger");
  make_folder(folder_);
  if (unfinished_ == Unfinished::resumed) {
    while (finished_ < shards_.size() && is_present(folder_ / file_name(finished_))) {
      ++finished_;
    }
    return;
  }
  for (const char* name : {kSingleFile, kIndexFile}) {
    require(!is_present(folder_ / name), folder_.string(), " already holds weights (", name,
            "): choose another folder");
  }
  require_disk_space(folder_, total_bytes_);
}

ShardWriter::~ShardWriter() {
  if (committed_ || unfinished_ == Unfinished::resumed) {
    return;
  }
  for (size_t shard = 0; shard < finished_; ++shard) {
    std::error_code ignored;
    fs::remove(folder_ / file_name(shard), ignored);
  }
}

std::string ShardWriter::file_name(size_t shard) const {
  if (shards_.size() == 1) {
    return kSingleFile;
  }
  return str(std::setfill('0'), "model-", std::setw(5), shard + 1, "-of-", std::setw(5),
             shards_.size(), ".safetensors");
}

std::pair<size_t, size_t> ShardWriter::modules_of(size_t shard) const {
  return {first_modules_[shard], first_modules_[shard + 1] - first_modules_[shard]};
}

SafetensorsWriter& ShardWriter::current() {
  require(finished_ < shards_.size(), "the weights of ", folder_, " are complete already");
  if (!writer_) {
    writer_ = std::make_unique<SafetensorsWriter>(
        folder_ / file_name(finished_), shards_[finished_], Metadata(), options_.durability);
  }
  return *writer_;
}

void ShardWriter::finish_shard() {
  current().commit();
  writer_.reset();
  ++finished_;
}

void ShardWriter::append(const void* data, int64_t bytes) {
  const auto* next = static_cast<const std::byte*>(data);
  while (bytes > current().remaining_bytes() && finished_ + 1 < shards_.size()) {
    const int64_t piece = current().remaining_bytes();
    current().append(next, piece);
    next += piece;
    bytes -= piece;
    finish_shard();
  }
  current().append(next, bytes);
}

void ShardWriter::commit() {
  if (finished_ < shards_.size()) {
    finish_shard();
  }
  require(finished_ == shards_.size(), "the weights of ", folder_.string(), " are incomplete");
  if (shards_.size() > 1) {
    IndexJson index;
    index["metadata"]["total_size"] = total_bytes_;
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      const std::string file = file_name(shard);
      for (const TensorHeader& tensor : shards_[shard]) {
        index["weight_map"][tensor.name] = file;
      }
    }
    write_text(folder_ / kIndexFile, index.dump(2) + "\n");
  }
  committed_ = true;
}

}  // namespace nybble
