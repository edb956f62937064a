#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "compress/model_files.h"
#include "format/checkpoint.h"
#include "format/json.h"
#include "format/output_folder.h"
#include "format/shards.h"

namespace nybble {

/// Told how much is done, and the total. It may throw to cancel.
using OnProgress = std::function<void(int64_t done, int64_t total)>;

/// What a step measured, for the report. It is stored with the step's shard, to outlive a kill.
using Figures = std::vector<double>;

/// Output tensors that are made together, and that share a shard.
struct WriteStep {
  std::vector<TensorHeader> outputs;
  /// What it reads. They count as progress, and leave resident memory once it has run.
  std::vector<const StoredTensor*> inputs;
  /// Appends the outputs' bytes. It is not called if an interrupted run finished its shard.
  std::function<Figures(ShardWriter&)> write;
};

/// Copies a tensor byte for byte, under `name` if one is given.
WriteStep copy_step(const StoredTensor& tensor, const std::string& name = "");

struct DerivedOptions {
  /// The command, and every option that affects the output, in any form.
  std::string job;
  /// Files and folders besides the source that the output depends on, such as data or an adapter.
  std::vector<std::filesystem::path> inputs;
  ShardOptions shards;
  OnProgress on_progress;  ///< in bytes of the steps' inputs
};

/// Writes a model that is made from another, into a new or empty folder outside the source. The
/// folder looks like a model only after `commit`. A run that is killed or fails leaves its finished
/// shards in a hidden folder, and the next one with the same job, source and inputs goes on from
/// them; any other starts afresh.
class DerivedCheckpoint {
 public:
  /// Claims the folder. Do so before any long computation, so that a bad one is refused at once.
  DerivedCheckpoint(const Checkpoint& source, const std::filesystem::path& out,
                    DerivedOptions options);
  DerivedCheckpoint(const DerivedCheckpoint&) = delete;
  DerivedCheckpoint& operator=(const DerivedCheckpoint&) = delete;
  ~DerivedCheckpoint();

  /// `write` makes this check; call it sooner if a long computation comes first.
  void require_space(int64_t output_bytes) const;

  /// A folder for the caller's own state. It is kept as finished shards are, until `commit`.
  std::filesystem::path scratch() const;

  /// The source's config.json, to edit.
  Json& config() { return *config_; }

  /// Holds the output's files until `commit`. One that is put here replaces the source's.
  const std::filesystem::path& staging() const { return folder_.path(); }

  /// Keeps one of the source's side files out of the output.
  void omit(const std::string& name);

  /// Writes all the weights, and returns each step's figures. Call it once.
  std::vector<Figures> write(const std::vector<WriteStep>& steps);

  /// Adds the config and the source's side files, and moves everything into place. Returns the
  /// report's common keys: source_bytes, output_bytes, files, resumed_files, copied_files and
  /// skipped_files.
  Json commit();

 private:
  void keep_only_weights() const;
  void discard_weights() const;

  const Checkpoint& source_;
  DerivedOptions options_;
  OtherFiles others_;
  std::unique_ptr<Json> config_;
  OutputFolder folder_;
  int64_t output_bytes_ = 0;
  int64_t files_ = 0;
  int64_t resumed_files_ = 0;
};

}  // namespace nybble
