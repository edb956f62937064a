// Gives each product to Hopper's kernel or to the portable one. The choice depends on the weights
// and never on the batch, as the two sum in different orders.

#include <algorithm>
#include <vector>

#include "backend/cuda/hopper/product.h"
#include "backend/cuda/hopper/tiling.h"
#include "backend/cuda/kernels.h"

namespace nybble::cuda {
namespace {

/// For heads that cut through tiles, which no published model's do.
void multiply_decoded(const Device& device, const Tensor& x, const DeviceWeight& weight,
                      Product product, const Tensor& y) {
  const DeviceMatrix matrix = weight.stack().first;
  const Tensor decoded = device.arena().temporary(DType::bf16, weight.shape());
  hopper::decode_rows(device, matrix.data, {}, 1, decoded);
  product.scale *= matrix.global_scale;
  portable_matmul(device, x, DeviceWeight(decoded, 1), product, y);
}

/// A sum that Hopper's kernel does not take whole. Terms that it takes along with the first still
/// go with that one, so that an adapter of an odd rank changes no bit of another's rows.
void add_in_parts(const Device& device, const Sum& sum, Product product) {
  Sum fused{.y = sum.y};
  std::vector<Term> others;
  for (const Term& term : sum.terms) {
    const bool may_join = others.empty() || !fused.terms.empty();
    fused.terms.push_back(term);
    if (!may_join || !hopper::takes(fused, product)) {
      fused.terms.pop_back();
      others.push_back(term);
    }
  }
  if (!fused.terms.empty()) {
    hopper::multiply(device, {&fused, 1}, product);
    product.accumulate = true;
  }
  for (const Term& term : others) {
    Tensor x = term.x;
    if (term.rows) {
      x = device.arena().temporary(x.dtype(), {term.row_count(), x.cols()});
      gather_rows(device, term.x, term.rows, x);
    }
    product.scale = term.scale;
    matmul(device, x, DeviceWeight::from(*term.weight), product, sum.y);
    product.accumulate = true;
  }
}

}  // namespace

void matmul(const Device& device, const Tensor& x, const DeviceWeight& weight,
            const Product& product, const Tensor& y) {
  const Sum sum{.terms = {{x, &weight, product.scale}}, .y = y};
  if (device.hopper() && hopper::takes(sum, product)) {
    hopper::multiply(device, {&sum, 1}, product);
  } else if (weight.tiled()) {
    multiply_decoded(device, x, weight, product, y);
  } else {
    portable_matmul(device, x, weight, product, y);
  }
}

bool project_fused(const Device& device, const Projections& projections) {
  const Product product{.transposed = projections.transposed,
                        .accumulate = projections.accumulate,
                        .expert_offsets = projections.expert_offsets};
  const auto taken = [&](const Sum& sum) { return hopper::takes(sum, product); };
  if (!device.hopper() || projections.sums.empty()) {
    return false;
  }
  if (std::ranges::all_of(projections.sums, taken)) {
    hopper::multiply(device, projections.sums, product, projections.gated);
    return true;
  }

  // Each sum goes the way that it would go alone.
  std::vector<Sum> sums = projections.sums;
  for (Sum& sum : sums) {
    sum.y = sum.y ? sum.y : device.arena().temporary(DType::bf16, projections.gated.shape());
    add_in_parts(device, sum, product);
  }
  if (projections.gated) {
    swiglu(device, sums.at(0).y, sums.at(1).y, projections.gated);
  }
  return true;
}

}  // namespace nybble::cuda
