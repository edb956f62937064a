#pragma once

#include <filesystem>
#include <string>

namespace nybble {

/// Fills a new or empty folder: files gather in `path()`, and move into place on `commit`, with
/// config.json last, so that the folder never looks like a model before it is one.
class OutputFolder {
 public:
  /// What an earlier run left unfinished is kept if its `job` was the same, and else removed.
  explicit OutputFolder(std::filesystem::path folder, const std::string& job = "");
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  const std::filesystem::path& destination() const { return folder_; }
  const std::filesystem::path& path() const { return files_; }

  /// A folder that lasts as long as the unfinished files do.
  std::filesystem::path state() const { return partial_ / "state"; }

  /// Leaves the unfinished files for a later run, as a kill does. Otherwise they are removed.
  void keep() { kept_ = true; }

  void commit();

 private:
  void require_vacant() const;
  void undo_moves() const;

  std::filesystem::path folder_;
  std::filesystem::path partial_;
  std::filesystem::path files_;
  bool created_ = false;
  bool kept_ = false;
  bool committed_ = false;
  int lock_ = -1;
};

}  // namespace nybble
