#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "autograd/parameters.h"
#include "autograd/var.h"

namespace nybble {

/// The gradient rules of the operations run so far.
class Tape {
 public:
  /// With `recompute`, a checkpointed function keeps only its input and is run again later.
  Tape(const ParameterGradients& gradients, bool recompute)
      : gradients_(&gradients), recompute_(recompute) {}

  void record(std::function<void()> step) { steps_.push_back(std::move(step)); }

  /// Runs the rules, last first, releasing what each one saved as it goes.
  void backward();

  const ParameterGradients& gradients() const { return *gradients_; }
  bool recomputes() const { return recompute_; }

 private:
  const ParameterGradients* gradients_;
  bool recompute_;
  std::vector<std::function<void()>> steps_;
};

class Observer;

/// What an operation runs in. Results are the same with a tape as without.
struct Context {
  Backend* backend = nullptr;
  DType activations = DType::bf16;
  Tape* tape = nullptr;
  Observer* observer = nullptr;

  Tensor empty(Shape shape) const { return backend->empty(activations, shape); }
  Context untaped() const { return {backend, activations, nullptr, observer}; }

  /// Where the gradient of `parameter` collects; absent unless it is being trained.
  Tensor gradient_of(const Tensor& parameter) const {
    return tape != nullptr ? tape->gradients().find(parameter) : Tensor();
  }

  /// Wraps an operation's output. If `tracked`, the backward pass calls rule(context, gradient of
  /// the output), which must leave that gradient as it is.
  template <typename Rule>
  Var result(const Tensor& value, bool tracked, Rule rule) const {
    if (tape == nullptr || !tracked) {
      return {value};
    }
    Var output = Var::tracked(value);
    tape->record([context = *this, gradient = output.gradient, rule = std::move(rule)] {
      if (const Tensor sum = gradient.take()) {
        rule(context, sum);
      }
    });
    return output;
  }
};

using VarFunction = std::function<Var(const Context&, const Var&)>;

/// Runs `function` on `input` on a tape of its own, and passes back the gradient that `seed` gives
/// for its output. Returns the input's gradient, if that is tracked.
Tensor differentiate(const Context& context, const VarFunction& function, const Var& input,
                     const std::function<Tensor(const Tensor& output)>& seed);

/// Calls `function`. On a recomputing tape nothing inside it is saved: the backward pass calls it
/// again, so it must own what it captures.
Var checkpoint(const Context& context, const VarFunction& function, const Var& input);

}  // namespace nybble
