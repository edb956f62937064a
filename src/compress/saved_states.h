#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace nybble {

/// What one layer hands to the next.
struct BatchStates {
  Tensor hidden;
  Tensor selection;  ///< optional
};

/// One layer's inputs on disk, a file a batch. The next layer's replace them all at once, so a kill
/// leaves one whole set or the other.
class SavedStates {
 public:
  /// Takes up what `work`/states holds if it was saved for the same `identity`. An empty `work`
  /// stands for a temporary folder, which goes with this object.
  SavedStates(const std::filesystem::path& work, const std::string& identity);
  SavedStates(const SavedStates&) = delete;
  SavedStates& operator=(const SavedStates&) = delete;
  ~SavedStates();

  const std::filesystem::path& folder() const { return folder_; }
  bool present() const { return layer_.has_value(); }
  /// Whose inputs they are; zero if there are none.
  size_t layer() const { return layer_.value_or(0); }
  BatchStates read(Backend& backend, size_t batch) const;

  void require_space(int64_t bytes) const;
  /// Starts the next set.
  void begin() const;
  void write(Backend& backend, size_t batch, const BatchStates& states) const;
  void commit(size_t layer);

  void clear();

 private:
  void remove_stale_sets() const;

  bool temporary_;
  std::filesystem::path folder_;
  std::optional<size_t> layer_;
};

}  // namespace nybble
