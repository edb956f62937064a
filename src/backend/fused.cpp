// The fused forms of backend.h in plain kernels.

#include "backend/backend.h"

namespace nybble {
namespace {

/// Writes a strip to y's columns from `first`.
void place(Backend& backend, const Strip& strip, const Tensor& y, int64_t first) {
  if (!strip.gain && !strip.angles) {
    backend.copy_columns(strip.x, strip.begin, strip.width, y, first);
    return;
  }
  const auto fresh = [&] { return backend.empty(y.dtype(), {y.rows(), strip.width}); };
  Tensor input = strip.x;
  if (strip.width < input.cols()) {
    input = fresh();
    backend.copy_columns(strip.x, strip.begin, strip.width, input, 0);
  }
  const Tensor output = strip.width < y.cols() ? fresh() : y;
  if (strip.gain) {
    backend.rms_norm(input, strip.gain, strip.epsilon, output);
  } else {
    const int64_t cols = input.size() / strip.angles.rows();
    backend.rope(
        input.with_cols(cols), strip.angles,
        {.head_dim = strip.width, .interleaved = strip.interleaved, .inverse = strip.inverse},
        output.with_cols(cols));
  }
  if (strip.width < y.cols()) {
    backend.copy_columns(output, 0, strip.width, y, first);
  }
}

}  // namespace

void Backend::join_strips(const Strip& left, const Strip& right, const Tensor& rows,
                          const Tensor& y) {
  if (left.x.rows() == 0) {
    return;
  }
  const Tensor joined = rows ? empty(y.dtype(), {rows.size(), y.cols()}) : y;
  place(*this, left, joined, 0);
  if (right.width > 0) {
    place(*this, right, joined, left.width);
  }
  if (rows) {
    scatter_rows(joined, rows, y);
  }
}

void Backend::add_rms_norm(const Tensor& a, const Tensor& b, const Tensor& gain, float epsilon,
                           const Tensor& sum, const Tensor& y) {
  add(a, b, sum);
  rms_norm(sum, gain, epsilon, y);
}

void Backend::route_and_sort(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
                             const Routes& routes, const ExpertOrder& order) {
  route(logits, bias, rule, routes);
  sort_by_expert(routes.experts, order);
}

void Backend::combine_and_add(const Tensor& x, const Tensor& rows, const Tensor& gates,
                              const Addends& addends, const Tensor& y) {
  combine(x, rows, gates, y);
  for (const Tensor& addend : {addends.first, addends.second}) {
    if (addend) {
      add(y, addend, y);
    }
  }
}

}  // namespace nybble
