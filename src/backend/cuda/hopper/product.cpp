// Turns sums of products into plans for the kernel.

#include "backend/cuda/hopper/product.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/cuda/hopper/product_plan.h"
#include "backend/cuda/hopper/tensor_map.h"
#include "backend/cuda/kernels.h"

namespace nybble::cuda::hopper {
namespace {

const DeviceWeight& weight_of(const Term& term) {
  return DeviceWeight::from(*term.weight);
}

bool is_tiled(const Term& term) {
  return weight_of(term).tiled();
}

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

void* aligned_data(const Tensor& tensor) {
  require(is_aligned(tensor.data()), "a product's tensors must start at a multiple of 16 bytes");
  return tensor.data();
}

/// The rows of a weight that each part takes.
HeadSplit parts_of(const Term& term, const Product& product) {
  const int64_t rows = term.weight->shape().rows;
  return product.heads.count > 0 ? product.heads
                                 : HeadSplit{term.weight->matrices(), rows, 0, rows};
}

bool takes(const Term& term, const Product& product) {
  const DeviceWeight& weight = weight_of(term);
  const HeadSplit parts = parts_of(term, product);
  if (weight.tiled()) {
    return (parts.stride | parts.offset | parts.size) % kSide == 0;
  }
  return !weight.has_nvfp4() && (parts.size | weight.shape().cols) % 8 == 0 &&
         weight.shape().size() > 0 && weight.matrices() <= kMostExperts &&
         is_aligned(weight.stack().first.data);
}

PlannedTerm plan_term(const Term& term, const Product& product) {
  require(term.x.dtype() == DType::bf16, "activations on cuda must be bf16, not ", term.x.dtype());
  require(term.x.bytes() < int64_t{1} << 36, "a product's input of ", term.x.shape(),
          " is over 64 GiB: use a smaller batch");
  const DeviceWeight& weight = weight_of(term);
  const MatrixStack& stack = weight.stack();
  const HeadSplit parts = parts_of(term, product);
  PlannedTerm planned{.x = aligned_data(term.x),
                      .rows = term.rows.data<int>(),
                      .depth = product.transposed ? static_cast<int>(parts.size) : stack.cols,
                      .scale = term.scale,
                      .frozen = weight.frozen()};
  const DeviceWeight& whole = weight.whole();
  planned.choice = &whole != &weight ? stack.table : nullptr;
  if (!weight.tiled()) {
    planned.matrices = {.start = stack.first.data + 2 * parts.offset * stack.cols,
                        .cols = stack.cols,
                        .rows = parts.size,
                        .matrices = planned.choice != nullptr ? whole.matrices() : parts.count,
                        .row_stride = stack.cols,
                        .matrix_stride = parts.stride * stack.cols};
    return planned;
  }

  const int band_bytes = stack.cols / kSide * kTileBytes;  // of 64 rows
  planned.tiles = stack.first.data + parts.offset / kSide * band_bytes;
  planned.table = stack.table;
  planned.part_bytes = parts.stride / kSide * band_bytes;
  planned.strip_bytes = product.transposed ? kTileBytes : band_bytes;
  planned.slice_bytes = product.transposed ? band_bytes : kTileBytes;
  planned.scale *= kNvfp4Correction * (stack.table == nullptr ? stack.first.global_scale : 1);
  return planned;
}

/// Whether two sums can share a plan, in which only their first terms are joint.
bool go_together(const Sum& a, const Sum& b) {
  const Term& first = a.terms.front();
  const Term& second = b.terms.front();
  const auto has_one_joint = [](const Sum& sum) {
    return std::none_of(sum.terms.begin() + 1, sum.terms.end(), is_tiled);
  };
  return first.x.data() == second.x.data() && first.x.shape() == second.x.shape() &&
         first.rows.data() == second.rows.data() && first.row_count() == second.row_count() &&
         is_tiled(first) == is_tiled(second) && has_one_joint(a) && has_one_joint(b);
}

/// How many sums, from the first on, one plan can hold.
size_t company_of_first(std::span<const Sum> sums) {
  size_t count = 1;
  size_t terms = sums[0].terms.size();
  while (count < std::min<size_t>(sums.size(), Plan::kMostSums) &&
         go_together(sums[0], sums[count])) {
    terms += sums[count].terms.size();
    if (terms > Plan::kMostTerms) {
      break;
    }
    ++count;
  }
  return count;
}

Plan describe(std::span<const Sum> sums, const Product& product) {
  const std::vector<Term>& leading = sums.front().terms;
  const auto unlike_first = [&](const Term& term) {
    return is_tiled(term) != is_tiled(leading.front());
  };
  const auto alike = std::ranges::find_if(leading, unlike_first) - leading.begin();
  Plan plan{.joint_terms = sums.size() > 1 ? 1 : static_cast<int>(alike),
            .transposed = product.transposed,
            .accumulate = product.accumulate,
            .expert_offsets = product.expert_offsets.data<int>(),
            .experts = static_cast<int>(product.expert_offsets ? leading[0].weight->matrices() : 0),
            .heads = static_cast<int>(std::max<int64_t>(product.heads.count, 1)),
            .rows = static_cast<int>(leading.front().row_count())};
  int terms = 0;
  for (const Sum& sum : sums) {
    require(!sum.y || sum.y.dtype() != DType::i32, "expected f32 or bf16 values, but found i32");
    const Term& first = sum.terms.front();
    const int64_t features =
        product.transposed ? first.weight->shape().cols : parts_of(first, product).size;
    plan.sums[plan.sum_count++] = {.y = aligned_data(sum.y),
                                   .wide = sum.y && sum.y.dtype() == DType::f32,
                                   .features = static_cast<int>(features),
                                   .first_term = terms,
                                   .terms = static_cast<int>(sum.terms.size())};
    plan.has_side_terms |= std::ssize(sum.terms) > plan.joint_terms;
    for (const Term& term : sum.terms) {
      plan.terms[terms++] = plan_term(term, product);
    }
  }
  plan.rounds_at_once = !plan.accumulate && std::ranges::none_of(plan.sums, &PlannedSum::wide);
  return plan;
}

void run(const Device& device, Plan& plan) {
  for (PlannedTerm& term : plan.terms) {
    if (term.matrices.start != nullptr) {
      term.map = map_boxes(term.matrices, plan.strip_features);
    }
    if (plan.boxed_tokens && term.x != nullptr) {
      term.x_map = map_boxes({.start = term.x,
                              .cols = term.depth,
                              .rows = plan.rows,
                              .matrices = plan.heads,
                              .row_stride = int64_t{plan.heads} * term.depth,
                              .matrix_stride = term.depth},
                             plan.tile_tokens);
    }
  }
  if (plan.packed()) {
    plan.transposed ? run_plan<true, true>(device, plan) : run_plan<true, false>(device, plan);
  } else {
    plan.transposed ? run_plan<false, true>(device, plan) : run_plan<false, false>(device, plan);
  }
}

/// Returns false if the work is better shared among blocks that hold only half of a pair.
bool multiply_gated(const Device& device, std::span<const Sum> sums, const Product& product,
                    const Tensor& gated) {
  if (sums.size() != 2 || company_of_first(sums) != 2) {
    return false;
  }
  Plan plan = describe(sums, product);
  plan.gated = aligned_data(gated);
  divide_work(device, plan);
  if (plan.shape.strips != 2 || !plan.rounds_at_once) {
    return false;
  }
  run(device, plan);
  return true;
}

}  // namespace

bool takes(const Sum& sum, const Product& product) {
  // Later terms are added after the sums are divided by their scale.
  const auto divides = [](const Term& term) { return std::isnormal(term.scale); };
  return !sum.terms.empty() && sum.terms.size() <= Plan::kMostTerms &&
         std::ranges::all_of(sum.terms, [&](const Term& term) { return takes(term, product); }) &&
         std::ranges::is_partitioned(sum.terms, is_tiled) &&
         std::all_of(sum.terms.begin() + 1, sum.terms.end(), divides);
}

void multiply(const Device& device, std::span<const Sum> sums, const Product& product,
              const Tensor& gated) {
  if (sums.front().terms.front().row_count() == 0 ||
      (gated && multiply_gated(device, sums, product, gated))) {
    return;
  }
  std::vector<Sum> stored(sums.begin(), sums.end());
  for (Sum& sum : stored) {
    sum.y = sum.y ? sum.y : device.arena().temporary(DType::bf16, gated.shape());
  }
  for (std::span<const Sum> rest = stored; !rest.empty();) {
    const size_t count = company_of_first(rest);
    Plan plan = describe(rest.first(count), product);
    divide_work(device, plan);
    run(device, plan);
    rest = rest.subspan(count);
  }
  if (gated) {
    swiglu(device, stored.at(0).y, stored.at(1).y, gated);
  }
}

}  // namespace nybble::cuda::hopper
