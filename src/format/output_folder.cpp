#include "format/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <set>
#include <vector>

#include "core/error.h"
#include "format/files.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kJob = "job";
constexpr const char* kMoves = "moves";  ///< the names that `commit` has begun to move, by line

std::set<std::string> lines_of(const fs::path& file) {
  std::set<std::string> lines;
  std::ifstream input(file);
  for (std::string line; std::getline(input, line);) {
    lines.insert(line);
  }
  return lines;
}

}  // namespace

OutputFolder::OutputFolder(fs::path folder, const std::string& job)
    : folder_(std::move(folder)),
      partial_(folder_ / ".partial"),
      files_(partial_ / "files"),
      created_(!is_present(folder_)) {
  make_folder(folder_);
  require_vacant();
  make_folder(partial_);
  lock_ = ::open(partial_.c_str(), O_RDONLY | O_CLOEXEC);
  require(lock_ >= 0, "cannot write ", partial_.string(), ": ",
          std::generic_category().message(errno));
  try {
    require(::flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
            "another process is writing ", folder_.string());
    undo_moves();
    if (job.empty() || !holds_text(partial_ / kJob, job)) {
      fs::remove(partial_ / kJob);  // first, so that a kill cannot leave half of a job's files
      for (const auto& entry : fs::directory_iterator(partial_)) {
        fs::remove_all(entry.path());
      }
      write_text(partial_ / kJob, job);
    }
    make_folder(files_);
    make_folder(state());
  } catch (...) {
    ::close(lock_);
    throw;
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (committed_ || !kept_) {
    fs::remove_all(partial_, ignored);
  }
  ::close(lock_);
  if (created_) {
    fs::remove(folder_, ignored);  // only if it is empty
  }
}

void OutputFolder::require_vacant() const {
  const std::set<std::string> moved = lines_of(partial_ / kMoves);
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename().string();
    const bool ours = entry.path() == partial_ || (moved.contains(name) && name != kConfig);
    require(ours, folder_.string(), " already holds ", name, ": choose a new or empty folder");
  }
}

void OutputFolder::undo_moves() const {
  for (const std::string& name : lines_of(partial_ / kMoves)) {
    if (is_present(folder_ / name) && !is_present(files_ / name)) {
      move_file(folder_ / name, files_ / name);
    }
  }
  fs::remove(partial_ / kMoves);
}

void OutputFolder::commit() {
  std::vector<std::string> names;
  std::string list;
  for (const auto& entry : fs::directory_iterator(files_)) {
    names.push_back(entry.path().filename().string());
    list += names.back() + "\n";
  }
  std::ranges::partition(names, [](const std::string& name) { return name != kConfig; });
  write_text(partial_ / kMoves, list);
  kept_ = true;  // if a move fails, the next run needs the list to take the others back
  for (const std::string& name : names) {
    move_file(files_ / name, folder_ / name);
  }
  committed_ = true;
}

}  // namespace nybble
