#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/divergence.h"

namespace nybble {

/// The next-token distributions that a student is to match.
class Teacher {
 public:
  /// Compares a student's logits for a pack's targets, from the one numbered `first` on.
  using Judge = std::function<Divergences(int64_t first, const CandidateLogits& student)>;

  Teacher() = default;
  Teacher(const Teacher&) = delete;
  Teacher& operator=(const Teacher&) = delete;
  virtual ~Teacher() = default;

  /// Fails unless it can teach this student these examples.
  virtual void check(const Model& student, std::span<const Example> examples) const = 0;
  /// A judge for each of `packs`, which are some of `examples`, packed to `batch_tokens`.
  virtual std::vector<Judge> prepare(std::span<const Example> examples, std::span<const Pack> packs,
                                     int64_t batch_tokens) const = 0;
};

/// Runs a model on each batch. The model and its adapter must outlive it.
class LiveTeacher final : public Teacher {
 public:
  explicit LiveTeacher(const AdaptedModel& model) : model_(model) {}

  void check(const Model& student, std::span<const Example> examples) const override;
  std::vector<Judge> prepare(std::span<const Example> examples, std::span<const Pack> packs,
                             int64_t batch_tokens) const override;

 private:
  AdaptedModel model_;
};

}  // namespace nybble
