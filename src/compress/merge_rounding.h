#pragma once

// Rounds a row of weights plus an update back into a number format, and measures what is left of
// the update.

#include <cstdint>
#include <span>
#include <vector>

namespace nybble {

/// Sums that compare the change which a merge made with the update that it was to make.
struct Survival {
  double update = 0;   ///< of the update's squares
  double change = 0;   ///< of the change's squares
  double overlap = 0;  ///< of their products
  double weights = 0;  ///< of the old weights' squares

  Survival& operator+=(const Survival& other);

  /// The change's length along the update, as a fraction of the update's.
  double survived() const;
  /// The norm of the rest of the change, over the update's.
  double noise() const;
  /// The update's norm over the weights'.
  double size() const;
};

enum class MergeRounding : uint8_t {
  nearest,  ///< the least error in each weight, which erases an update below half a step
  /// The same in rows where that keeps the update. In the others, each weight goes to either of
  /// its two neighbours on the grid, with the chances that make it right on average.
  preserving,
};

/// Formats whose codes are a sign and a magnitude.
enum class Grid : uint8_t { e2m1, e4m3, bf16, f16 };

/// One thread's working memory for rows of one length.
class MergedRow {
 public:
  explicit MergedRow(int64_t cols);

  std::vector<float> base;
  std::vector<float> update;
  std::vector<float> units;  ///< what a value of one stands for, by column; ones at first
  std::vector<uint16_t> codes;

  /// Fills `codes`. `dither` is uniform in [0, 1), and must be drawn anew for each row.
  Survival round(Grid grid, MergeRounding rounding, float dither);

  /// How the row compares if it is stored as `values`.
  Survival measure(std::span<const float> values) const;

 private:
  template <typename Format>
  Survival round_in(MergeRounding rounding, float dither);
  template <typename Format>
  void round_at_random(float dither);

  std::vector<float> values_;
};

}  // namespace nybble
