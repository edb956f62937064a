#pragma once

#include "autograd/tape.h"

namespace nybble {

/// Some of a value's columns, which are not copied until they are joined.
struct Columns {
  Strip strip;
  Gradient gradient;  ///< of these columns alone, before any norm or rotation

  static Columns all_of(const Var& x) { return {{.x = x.value, .width = x.cols()}, x.gradient}; }

  /// As rms_norm would make them.
  Columns normed(const Tensor& gain, float epsilon) const;
  /// As rope would make them, if each row is a head and each token has equally many.
  Columns rotated(const Tensor& angles, bool interleaved) const;
};

struct ColumnHalves {
  Columns left;
  Columns right;
};

/// Cuts every row after `width` columns.
ColumnHalves split_columns(const Context& ctx, const Var& x, int64_t width);

/// Copies the columns side by side, in one pass.
Var join_columns(const Context& ctx, const Columns& left, const Columns& right = {});

/// The rows of x at distinct i32 `indices`.
Var take_rows(const Context& ctx, const Var& x, const Tensor& indices);

/// A view of `count` rows from `begin`.
Var row_range(const Context& ctx, const Var& x, int64_t begin, int64_t count);

/// Rows that are each copied equally often.
struct Repeats {
  Tensor sources;  ///< i32: each copy's row
  Tensor copies;   ///< i32 [rows, times]: each row's copies
};

Var repeat_rows(const Context& ctx, const Var& x, const Repeats& repeats);
/// The transpose of that: each row is the sum of its copies, in their order.
Var sum_repeats(const Context& ctx, const Var& x, const Repeats& repeats);

}  // namespace nybble
