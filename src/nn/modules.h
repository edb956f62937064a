#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nn/adapters.h"
#include "nn/weights.h"

namespace nybble {

/// One block's weights with an adapter's factors laid over them, by their names in the table.
class Modules {
 public:
  Modules(const WeightStore& weights, Adapters adapters, size_t block);

  /// The same for some of the batch's rows: see Adapters::of_rows.
  Modules of_rows(Backend& backend, const Tensor& rows) const;
  /// The same for other rows, which have these `owners`: see Adapters::owners.
  Modules with_owners(const Tensor& owners) const;
  const Tensor& owners() const { return adapters_.owners(); }

  const Matrix& matrix(const std::string& name) const { return block_->matrices.at(name); }
  const Tensor& vector(const std::string& name) const { return block_->vectors.at(name); }
  Tensor optional_vector(const std::string& name) const;

  Linear linear(const std::string& name) const { return linear(name, matrix(name)); }
  /// A layer whose weight is tied to another's.
  Linear linear(const std::string& name, const Matrix& tied) const;

  /// mlp(order), where that takes rows of `x` through the routed experts: see Block::run_experts.
  Var run_experts(const Context& ctx, const Var& x, const ExpertOrder& order,
                  const std::function<Var(const ExpertOrder&)>& mlp) const;

 private:
  std::shared_ptr<const Block> block_;
  size_t index_;
  Adapters adapters_;
};

}  // namespace nybble
