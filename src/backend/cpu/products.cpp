// Products with weights, divided among threads. The panels of all the parts' outputs are numbered
// in one line, and a task takes a stretch of it, so a call is one parallel pass however many sums
// it has. A task finishes its blocks: it adds every term, and applies swiglu while they are in
// cache. Which kernels a term uses depends on its weight alone, and no kernel's bits depend on the
// block, so the cuts are free to follow the batch and the number of threads.

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/float_products.h"
#include "backend/cpu/parts.h"
#include "backend/cpu/weights.h"

namespace nybble::cpu {
namespace {

/// The largest blocks, in tokens by columns, that keep their operands and sums in the L2 cache.
constexpr Extent kFloatBlock = {144, 256};
constexpr Extent kBf16Block = {256, 512};

/// Work that is not worth sharing with another thread.
constexpr int64_t kLeastCycles = 1 << 12;
/// Work that is worth cutting in two, so that a thread which is done early can take a half.
constexpr int64_t kLongCycles = 1 << 17;
constexpr int64_t kWeightsReadPerCycle = 8;

class Call {
 public:
  Call(const Kernels& kernels, const Projections& projections, const HeadSplit& heads)
      : kernels_(kernels), projections_(projections), heads_(heads) {}

  int64_t tokens() const { return first_term().row_count(); }

  /// The sums that have columns of their own: the two halves of a gated pair share theirs.
  std::span<const Sum> outputs() const {
    return std::span(projections_.sums).first(projections_.gated ? 1 : projections_.sums.size());
  }

  /// Of one part's output, and of its contraction.
  int64_t width(const Term& term) const { return side(term, projections_.transposed); }
  int64_t depth(const Term& term) const { return side(term, !projections_.transposed); }

  bool mainly_bf16() const { return uses_bf16(first_term(), 0); }

  /// A rough time for the whole call on one core.
  int64_t cycles() const {
    const int64_t speed = mainly_bf16() ? kernels_.bf16->speed : kernels_.products->panel;
    const int64_t used = std::min(tokens(), first_term().weight->matrices());
    int64_t weights = 0;
    for (const Sum& sum : projections_.sums) {
      for (const Term& term : sum.terms) {
        weights += width(term) * depth(term) * std::max<int64_t>(heads_.count, 1);
      }
    }
    return weights * tokens() / speed + weights * used / kWeightsReadPerCycle;
  }

  /// Makes one of `outputs()`, for the part's tokens and `cols` of its columns.
  void finish(const Sum& sum, const Part& part, Range cols) const {
    if (!projections_.gated) {
      add_terms(sum, part, cols, destination(sum, part, cols));
      return;
    }
    thread_local Scratch memory[2];
    const Rows gated = window(projections_.gated, part.tokens.begin, cols.begin);
    Rows halves[2];
    for (int i = 0; i < 2; ++i) {
      const Sum& half = projections_.sums[i];
      const int64_t stride = padded(cols.size);
      halves[i] = half.y ? destination(half, part, cols)
                         : Rows{memory[i].get(part.tokens.size * stride), stride, gated.bf16};
      add_terms(half, part, cols, halves[i]);
    }
    for (int64_t row = 0; row < part.tokens.size; ++row) {
      kernels_.rows->swiglu(cols.size, window(halves[0], row, 0), window(halves[1], row, 0),
                            window(gated, row, 0));
    }
  }

 private:
  const Term& first_term() const { return projections_.sums.front().terms.front(); }

  int64_t side(const Term& term, bool columns) const {
    const Shape shape = term.weight->shape();
    return columns ? shape.cols : place(0, heads_, shape).weight_rows.size;
  }

  /// `multiply` has checked that the weight is the CPU's.
  static const HostMatrix& matrix_of(const Term& term, int64_t index) {
    return static_cast<const CpuWeight*>(term.weight)->matrix(index);
  }

  bool uses_bf16(const Term& term, int64_t matrix) const {
    const Encoding encoding = matrix_of(term, matrix).encoding;
    return kernels_.bf16 != nullptr && term.x.dtype() == DType::bf16 &&
           (encoding == Encoding::bf16 || encoding == Encoding::nvfp4) &&
           depth(term) >= kLeastBf16Depth;
  }

  Rows destination(const Sum& sum, const Part& part, Range cols) const {
    const Placement at = place(part.head, heads_, sum.terms.front().weight->shape());
    const int64_t first = projections_.transposed ? at.in_col : at.out_col;
    return window(sum.y, part.tokens.begin, first + cols.begin);
  }

  /// The term's product for some of a part's tokens and columns, with nowhere to go yet.
  BlockProduct block_of(const Term& term, const Part& part, Range tokens, Range cols) const {
    const HostMatrix& w = matrix_of(term, part.matrix);
    const Placement at = place(part.head, heads_, w.shape);
    const bool transposed = projections_.transposed;
    const int64_t token = part.tokens.begin + tokens.begin;
    return {.x = window(term.x, term.rows ? 0 : token, transposed ? at.out_col : at.in_col),
            .picks = term.rows ? term.rows.data<int32_t>() + token : nullptr,
            .tokens = tokens.size,
            .w = transposed ? submatrix(w, at.weight_rows, cols)
                            : submatrix(w, {at.weight_rows.begin + cols.begin, cols.size},
                                        {0, w.shape.cols}),
            .transposed = transposed,
            .scale = term.scale * w.global_scale};
  }

  void add_terms(const Sum& sum, const Part& part, Range cols, const Rows& y) const {
    thread_local Scratch memory;
    for (const Term& term : sum.terms) {
      const bool bf16 = uses_bf16(term, part.matrix);
      const Extent most = bf16 ? kBf16Block : kFloatBlock;
      for (int64_t row = 0; row < part.tokens.size; row += most.rows) {
        for (int64_t col = 0; col < cols.size; col += most.cols) {
          BlockProduct work =
              block_of(term, part, {row, std::min(most.rows, part.tokens.size - row)},
                       {cols.begin + col, std::min(most.cols, cols.size - col)});
          work.accumulate = projections_.accumulate || &term != &sum.terms.front();
          work.y = window(y, row, col);
          if (bf16) {
            kernels_.bf16->multiply(work,
                                    memory.get<std::byte>(kernels_.bf16->scratch_bytes(work)));
          } else {
            multiply_floats(kernels_, work);
          }
        }
      }
    }
  }

  const Kernels& kernels_;
  const Projections& projections_;
  HeadSplit heads_;
};

/// Enough tasks for the threads to finish together: one, or a few for each that is worth using.
int64_t count_tasks(int64_t cycles, int64_t threads) {
  if (threads == 1 || cycles < threads * kLongCycles) {
    return std::clamp<int64_t>(cycles / kLeastCycles, 1, threads);
  }
  return threads * std::min<int64_t>(cycles / (threads * kLongCycles), 8);
}

}  // namespace

void CpuBackend::matmul(const Tensor& x, const Weight& weight, const Product& product,
                        const Tensor& y) {
  multiply({.sums = {{{{x, &weight, product.scale}}, y}},
            .transposed = product.transposed,
            .accumulate = product.accumulate,
            .expert_offsets = product.expert_offsets},
           product.heads);
}

void CpuBackend::project(const Projections& projections) {
  require(!projections.gated || projections.sums.size() == 2, "swiglu takes two sums, not ",
          projections.sums.size());
  if (!projections.sums.empty()) {
    multiply(projections, {});
  }
}

void CpuBackend::multiply(const Projections& projections, const HeadSplit& heads) {
  for (const Sum& sum : projections.sums) {
    require(!sum.terms.empty(), "a sum of products needs at least one term");
    for (const Term& term : sum.terms) {
      cpu_weight(*term.weight);
      if (term.rows) {
        check_indices(term.rows, term.x.rows(), "row");
      }
    }
  }
  const Call call(kernels_, projections, heads);
  const bool bf16 = call.mainly_bf16();
  const Extent most = bf16 ? kBf16Block : kFloatBlock;
  const int64_t tile = bf16 ? 32 : kernels_.products->tile_rows;
  const int64_t panel =
      bf16 ? kernels_.bf16->panel : std::max(kernels_.products->panel, kNvfp4Block);
  const auto panels_of = [&](const Sum& sum) {
    return ceil_div(call.width(sum.terms.front()), panel);
  };
  int64_t panels = 0;  // of one part
  for (const Sum& sum : call.outputs()) {
    panels += panels_of(sum);
  }

  // Both sides of a block are unpacked anew for it, so square blocks cost least.
  const int64_t tasks = count_tasks(call.cycles(), pool_.size());
  const int64_t area = call.tokens() * std::max<int64_t>(heads.count, 1) * panels * panel / tasks;
  const int64_t height = round_up(std::max<int64_t>(std::llround(std::sqrt(2 * area)), 24), tile);
  const Product product = {.expert_offsets = projections.expert_offsets, .heads = heads};
  const std::vector<Part>& parts =
      list_parts(product, call.tokens(), std::min(height, most.rows), tile);
  const int64_t count = std::ssize(parts) * panels;
  if (count == 0) {
    return;
  }
  const int64_t most_panels = most.cols / panel;
  const int64_t rounds = tasks == 1 ? 1 : ceil_div(count, tasks * most_panels);

  parallel(count, ceil_div(count, tasks * rounds), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const Sum* sum = call.outputs().data();
      int64_t first = begin % panels;
      for (; first >= panels_of(*sum); ++sum) {
        first -= panels_of(*sum);
      }
      const int64_t taken = std::min({end - begin, panels_of(*sum) - first, most_panels});
      const int64_t last_col = std::min((first + taken) * panel, call.width(sum->terms.front()));
      call.finish(*sum, parts[begin / panels], {first * panel, last_col - first * panel});
      begin += taken;
    }
  });
}

}  // namespace nybble::cpu
