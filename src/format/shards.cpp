#include "format/shards.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// An index has up to hundreds of thousands of keys: too many for the order-keeping `Json`.
using IndexJson = nlohmann::json;

[[noreturn]] void explain_absent_weights(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    require(name != "adapter_config.json", folder.string(), " is an adapter, not a model");
    require(!name.starts_with("pytorch_model") && !name.ends_with(".gguf"), folder.string(),
            " holds ", name, ", and nybble reads only safetensors");
  }
  fail(folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile);
}

/// By name alone: the files of a Hugging Face cache are links that lead out of their folder.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::find(name, "..") == name.end();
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
  const MappedFile index(folder / kIndexFile);
  Metadata places;
  try {
    IndexJson::parse(index.text()).at("weight_map").get_to(places);
  } catch (const IndexJson::exception& error) {
    fail(index.path().string(), " is not a valid index: ", error.what());
  }
  std::set<std::string> files;
  for (const auto& [tensor, file] : places) {
    if (files.insert(file).second) {
      require(stays_inside(file), index.path().string(), " puts ", tensor, " in \"", file,
              "\", which is outside the model's folder");
      require(is_present(folder / file), (folder / file).string(),
              " is missing: the index expects ", tensor, " there");
    }
  }
  return {.files = {files.begin(), files.end()}, .promised = {places.begin(), places.end()}};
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
