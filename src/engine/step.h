#pragma once

#include <span>
#include <vector>

#include "engine/job.h"

namespace nybble {

/// A sequence's rows in a step.
struct Part {
  static constexpr int64_t kPadding = -1;

  int64_t id = kPadding;
  int32_t first_row = 0;
  int32_t rows = 0;
  /// Its last `outputs` rows have final states, from this one of the step's on.
  int32_t first_output = 0;
  int32_t outputs = 0;
  /// A token is drawn from each of its last `draws` rows: none, one, or one more than its drafts.
  int32_t first_draw = 0;
  int32_t draws = 0;
};

/// A plan laid out as one batch.
class Step {
 public:
  struct Shape {
    int64_t sequences = 0;
    int64_t max_keys = 0;
    std::vector<const Adapter*> adapters;
    bool mixed = false;

    bool operator==(const Shape&) const = default;
  };

  struct Options {
    int64_t draft_steps = 0;
    int64_t lookahead = 0;
    std::span<const int32_t> scratch_pages;  ///< for padding; without them there is none
    int64_t sources = 0;                     ///< the columns of the tensor that `pack` feeds from
  };

  /// `jobs` has one for each of the plan's works.
  Step(std::span<const Work> plan, std::span<const Job* const> jobs, const Options& options);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  std::span<const Part> parts() const { return parts_; }
  std::span<const Segment> segments() const { return segments_; }
  int64_t draws() const { return std::ssize(drawn_outputs_); }
  /// The outputs that tokens are drawn from, or none if those are all.
  std::span<const int32_t> drawn_outputs() const;
  bool wants_routes() const { return wants_routes_; }

  /// Whether every sequence has one new token and its drafts. Such steps with one shape queue the
  /// same kernels.
  bool decodes() const { return decodes_; }
  const Shape& shape() const { return shape_; }

  /// Sends the batch, and copies into it from `source` the tokens that the host has yet to read.
  /// `memory` is optional: that of an earlier batch of the same shape.
  Batch pack(Backend& backend, const KvCache& cache, const Tensor& source,
             const Tensor& memory = {}) const;
  Adapters adapters(const Batch& batch) const;

 private:
  void add_tokens(const Work& work, const Job& job, const Options& options);
  /// Adds the part whose tokens came last.
  void add_part(Part part, const Segment& segment);

  std::vector<Token> tokens_;
  std::vector<Part> parts_;
  std::vector<Segment> segments_;
  std::vector<int32_t> outputs_;
  std::vector<int32_t> drawn_outputs_;
  std::vector<int32_t> feeds_;  ///< (entry of the source, row)
  Shape shape_;
  bool decodes_ = true;
  bool wants_routes_ = false;
};

}  // namespace nybble
