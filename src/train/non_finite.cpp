#include "train/non_finite.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "nn/observer.h"

namespace nybble {
namespace {

class FirstSpoiledInput : public Observer {
 public:
  explicit FirstSpoiledInput(std::shared_ptr<const TensorTable> table) : table_(std::move(table)) {}

  void input(const Context& ctx, size_t block, std::string_view module, const Tensor& x,
             const Grouping& /*grouping*/) override {
    if (!spoiled_.empty()) {
      return;
    }
    Backend& backend = *ctx.backend;
    const Tensor norms = backend.empty(DType::f32, {1, x.rows()});
    backend.row_norms(x, norms, backend.empty_like(norms));
    (all_finite(backend.download<float>(norms)) ? sound_ : spoiled_) =
        str(table_->blocks[block].prefix, module);
  }

  std::string place() const {
    return str("after the input of ", sound_, " and before ",
               spoiled_.empty() ? "the logits" : "that of " + spoiled_);
  }

 private:
  std::shared_ptr<const TensorTable> table_;
  std::string sound_ = kEmbeddingName;
  std::string spoiled_;
};

}  // namespace

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

std::string find_non_finite_state(const Model& model, const Adapter* adapter,
                                  std::span<const Token> tokens) {
  FirstSpoiledInput observer(model.adapter_base().table);
  Context ctx = model.context();
  ctx.observer = &observer;
  const Segment segment{tokens};
  std::vector<int32_t> rows(tokens.size());
  std::ranges::generate(rows, [row = 0]() mutable { return row++; });
  model.forward(ctx, pack_batch(model.backend(), {&segment, 1}, rows, nullptr), adapter);
  return observer.place();
}

std::string find_non_finite_gradient(const Parameters& parameters, std::span<const float> squares) {
  const auto spoiled = [](float square) { return !std::isfinite(square); };
  // Parameters are listed layer by layer, and the backward pass begins at the last.
  const auto last = std::find_if(squares.rbegin(), squares.rend(), spoiled);
  return str("in the backward pass, at or above ",
             parameters.all()[squares.rend() - last - 1].whole_names.front(), "; ",
             std::ranges::count_if(squares, spoiled), " of ", squares.size(),
             " gradients are spoiled");
}

}  // namespace nybble
