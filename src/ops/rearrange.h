#pragma once

#include "autograd/tape.h"

namespace nybble {

struct ColumnHalves {
  Var left;
  Var right;
};

/// Cuts every row after `width` columns.
ColumnHalves split_columns(const Context& ctx, const Var& x, int64_t width);
Var join_columns(const Context& ctx, const Var& left, const Var& right);

/// The rows of x at distinct i32 `indices`.
Var take_rows(const Context& ctx, const Var& x, const Tensor& indices);

}  // namespace nybble
