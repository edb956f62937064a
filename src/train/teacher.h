#pragma once

#include <functional>
#include <span>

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
  /// `pack` is one of `examples`.
  virtual Judge prepare(std::span<const Example> examples, const Pack& pack) const = 0;
};

/// Runs a model on each batch. The model and its adapter must outlive it.
class LiveTeacher final : public Teacher {
 public:
  explicit LiveTeacher(const AdaptedModel& model) : model_(model) {}

  void check(const Model& student, std::span<const Example> examples) const override;
  Judge prepare(std::span<const Example> examples, const Pack& pack) const override;

 private:
  AdaptedModel model_;
};

}  // namespace nybble
