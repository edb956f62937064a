#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "format/safetensors.h"

namespace nybble {

/// The names of a model folder's weight files: model.safetensors, or else those of its index.
struct ShardList {
  std::vector<std::string> files;
  std::vector<std::pair<std::string, std::string>> promised;  ///< the index's tensors and files
};

ShardList list_shards(const std::filesystem::path& folder);

struct ShardOptions {
  int64_t shard_bytes = 5'000'000'000;
  Durability durability = Durability::synced;
};

/// What becomes of the shards that a writer finished, if it is not committed.
enum class Unfinished : uint8_t {
  removed,
  resumed,  ///< they stay, and a writer of the same modules goes on after them
};

/// Streams a model's weights into a folder that has none: one file, or shards and last their index.
class ShardWriter {
 public:
  /// `modules` are sets of tensors that must share a file, as a weight and its scales do.
  ShardWriter(std::filesystem::path folder, const std::vector<std::vector<TensorHeader>>& modules,
              ShardOptions options = {}, Unfinished unfinished = Unfinished::removed);
  ShardWriter(const ShardWriter&) = delete;
  ShardWriter& operator=(const ShardWriter&) = delete;
  ~ShardWriter();

  /// Takes the tensors' bytes in the order of their declaration, in pieces of any size.
  void append(const void* data, int64_t bytes);

  /// Puts a full shard in place, which otherwise waits for the next shard's first bytes.
  void finish_shard();
  void commit();

  int64_t shard_count() const { return std::ssize(shards_); }
  int64_t finished_shards() const { return static_cast<int64_t>(finished_); }

  /// The first of a shard's modules, and their number.
  std::pair<size_t, size_t> modules_of(size_t shard) const;

 private:
  std::string file_name(size_t shard) const;
  SafetensorsWriter& current();

  std::filesystem::path folder_;
  ShardOptions options_;
  Unfinished unfinished_;
  std::vector<std::vector<TensorHeader>> shards_;
  std::vector<size_t> first_modules_;  ///< by shard, and last the number of modules
  int64_t total_bytes_ = 0;
  std::unique_ptr<SafetensorsWriter> writer_;
  size_t finished_ = 0;
  bool committed_ = false;
};

}  // namespace nybble
