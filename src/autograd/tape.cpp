#include "autograd/tape.h"

namespace nybble {

void Tape::backward() {
  while (!steps_.empty()) {
    steps_.back()();
    steps_.pop_back();
  }
}

Tensor differentiate(const Context& context, const VarFunction& function, const Var& input,
                     const std::function<Tensor(const Tensor& output)>& seed) {
  Tape tape(context.tape->gradients(), false);
  const Var leaf = input.gradient ? Var::tracked(input.value) : input;
  {
    const Var output = function({context.backend, context.activations, &tape}, leaf);
    output.gradient.add(*context.backend, seed(output.value));
  }
  tape.backward();
  return leaf.gradient.take();
}

Var checkpoint(const Context& context, const VarFunction& function, const Var& input) {
  if (context.tape == nullptr || !context.tape->recomputes()) {
    return function(context, input);
  }
  const Tensor output = function(context.untaped(), {input.value}).value;
  // Always tracked: only running the function on a tape shows whether it holds a parameter.
  return context.result(output, true, [function, input](const Context& ctx, const Tensor& dy) {
    if (const Tensor dx = differentiate(ctx, function, input, [&](const Tensor&) { return dy; })) {
      input.gradient.add(*ctx.backend, dx);
    }
  });
}

}  // namespace nybble
