// Backend::project in plain kernels, for back ends and shapes that have no fused one.

#include "backend/backend.h"

namespace nybble {
namespace {

/// Gathers terms' rows, once for terms in a run that read the same ones.
class Inputs {
 public:
  explicit Inputs(Backend& backend) : backend_(backend) {}

  Tensor of(const Term& term) {
    if (!term.rows) {
      return term.x;
    }
    if (last_ == nullptr || last_->x.data() != term.x.data() ||
        last_->rows.data() != term.rows.data()) {
      gathered_ = backend_.empty(term.x.dtype(), {term.row_count(), term.x.cols()});
      backend_.gather_rows(term.x, term.rows, gathered_);
      last_ = &term;
    }
    return gathered_;
  }

 private:
  Backend& backend_;
  const Term* last_ = nullptr;
  Tensor gathered_;
};

}  // namespace

void Backend::project(const Projections& projections) {
  Inputs inputs(*this);
  std::vector<Tensor> results;
  for (const Sum& sum : projections.sums) {
    results.push_back(sum.y || !projections.gated ? sum.y : empty_like(projections.gated));
    Product product{.transposed = projections.transposed,
                    .accumulate = projections.accumulate,
                    .expert_offsets = projections.expert_offsets};
    for (const Term& term : sum.terms) {
      product.scale = term.scale;
      matmul(inputs.of(term), *term.weight, product, results.back());
      product.accumulate = true;
    }
  }
  if (projections.gated) {
    swiglu(results.at(0), results.at(1), projections.gated);
  }
}

}  // namespace nybble
