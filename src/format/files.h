#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace nybble {

/// A whole file, mapped read-only. A Git LFS pointer in its place is an error.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::filesystem::path& path() const { return path_; }
  const std::byte* data() const { return data_; }
  int64_t size() const { return size_; }
  std::string_view text() const;

  /// Takes these bytes out of the process's resident memory. They stay readable.
  void release(const std::byte* begin, int64_t bytes) const;

 private:
  std::filesystem::path path_;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

/// Whether a file must be on the disk before it takes its name, so as to survive a power cut.
enum class Durability : uint8_t { synced, cached };

/// A file that appears, whole, on `commit`. Until then whatever has its name is untouched.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, Durability durability = Durability::synced);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  const std::filesystem::path& path() const { return path_; }
  void write_at(int64_t offset, const void* data, int64_t bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  Durability durability_;
  int descriptor_ = -1;
};

void write_text(const std::filesystem::path& file, std::string_view text);

/// Whether `file` is there, and holds exactly this.
bool holds_text(const std::filesystem::path& file, std::string_view text);

/// Renames in one step, replacing any file at `to`.
void move_file(const std::filesystem::path& from, const std::filesystem::path& to);

/// Creates `folder` and its parents where they are absent.
void make_folder(const std::filesystem::path& folder);

void require_disk_space(const std::filesystem::path& folder, int64_t bytes);

/// Whether anything has this name, even a link whose target is gone.
bool is_present(const std::filesystem::path& path);

}  // namespace nybble
