#include "models/layer.h"

#include <utility>

#include "ops/elementwise.h"

namespace nybble {

Layer Layer::on_own_rows() const {
  const Interval own = rows.own();
  Layer narrowed = *this;
  narrowed.rows = RowShares(own.count);
  if (const Tensor& owners = modules.owners(); owners && !rows.alone()) {
    narrowed.modules = modules.with_owners(owners.with_cols(1).row_range(own.begin, own.count));
  }
  return narrowed;
}

Var Layer::summed(Linear linear, const Var& x) const {
  const Tensor bias = std::exchange(linear.bias, {});
  const Var sum = rows.sum(ctx, linear(ctx, x));
  return bias ? add_bias(ctx, sum, bias) : sum;
}

}  // namespace nybble
