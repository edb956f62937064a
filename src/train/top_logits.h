#pragma once

// A teacher's likeliest tokens and log-probabilities, in a file: docs/reference/distillation.md.

#include <filesystem>
#include <functional>
#include <optional>
#include <unordered_map>

#include "format/files.h"
#include "train/teacher.h"

namespace nybble {

struct TopLogitsOptions {
  int64_t top_k = 64;       ///< cut to the vocabulary
  uint64_t teacher_id = 0;  ///< the caller's digest of the teacher's files
  int64_t batch_tokens = 4096;
  /// Told the targets that are done, and their total. It may throw to cancel.
  std::function<void(int64_t done, int64_t total)> on_progress;
};

/// Writes a new file. Until that is whole, its name ends in ".partial", and a later call with the
/// same teacher and examples goes on from there. Every rank calls it, and rank 0 writes.
void write_top_logits(const AdaptedModel& teacher, std::span<const Example> examples,
                      const std::filesystem::path& file, const TopLogitsOptions& options);

/// Teaches from such a file. Its KL counts all the tokens that the file omits as one, so it is a
/// lower bound of the true KL, and like it is zero for a student that equals the teacher.
class CachedTeacher final : public Teacher {
 public:
  /// Fails unless the file was written for just these examples and this vocabulary, and by this
  /// teacher if one is named. It can then teach any of the examples, in any order.
  CachedTeacher(const std::filesystem::path& file, std::span<const Example> examples,
                int64_t vocabulary, std::optional<uint64_t> teacher_id = {});

  int64_t top_k() const { return top_k_; }
  uint64_t teacher_id() const { return teacher_id_; }

  void check(const Model& student, std::span<const Example> examples) const override;
  std::vector<Judge> prepare(std::span<const Example> examples, std::span<const Pack> packs,
                             int64_t batch_tokens) const override;

 private:
  Judge judge(std::span<const Example> examples, const Pack& pack) const;

  MappedFile file_;
  int64_t vocabulary_;
  int64_t top_k_ = 0;
  uint64_t teacher_id_ = 0;
  std::unordered_map<uint64_t, int64_t> offsets_;  ///< of each example's record, by its digest
};

}  // namespace nybble
