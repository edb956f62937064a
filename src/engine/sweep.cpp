#include "engine/sweep.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "backend/link.h"

namespace nybble {
namespace {

using Tensors = std::vector<Tensor>;

/// A tensor for each pack, which the backward pass will need. Any may be absent.
class Saved {
 public:
  /// With `offloaded`, they start for the host.
  Saved(Backend& backend, Tensors tensors, bool offloaded)
      : backend_(backend), near_(std::move(tensors)) {
    if (offloaded) {
      move(near_, far_, backend.link().host_arena(), &Link::stow);
    }
  }

  /// Frees the device's memory, if they were sent to the host.
  void settle() {
    transfer_.wait();
    if (!far_.empty()) {
      near_.clear();
    }
  }

  void prefetch() {
    if (near_.empty()) {
      move(far_, near_, backend_.arena(), &Link::fetch);
    }
  }

  const Tensors& get() {
    prefetch();
    transfer_.wait();
    return near_;
  }

 private:
  void move(const Tensors& from, Tensors& to, const Arena& arena,
            Transfer (Link::*start)(std::vector<Link::Copy>)) {
    std::vector<Link::Copy> copies;
    for (const Tensor& tensor : from) {
      to.push_back(tensor ? arena.temporary(tensor.dtype(), tensor.shape()) : Tensor());
      if (tensor) {
        copies.push_back({tensor, to.back()});
      }
    }
    transfer_ = (backend_.link().*start)(std::move(copies));
  }

  Backend& backend_;
  Tensors near_;
  Tensors far_;
  Transfer transfer_;
};

/// The gradients' sums, with those of some values brought to the device if they are on the host.
class NearSums {
 public:
  NearSums(Backend& backend, const ParameterGradients& all, const Tensors& values)
      : backend_(backend), sums_(all) {
    if (!all.on_host()) {
      return;
    }
    for (const Tensor& value : values) {
      const Tensor far = all.find(value);
      copies_.push_back({far, backend.empty_like(far)});
      sums_.replace(value, copies_.back().to);
    }
    transfer_ = backend.link().fetch(copies_);
  }

  const ParameterGradients& get() {
    transfer_.wait();
    return sums_;
  }

  Transfer send_back() {
    for (auto& [from, to] : copies_) {
      std::swap(from, to);
    }
    return copies_.empty() ? Transfer() : backend_.link().stow(std::move(copies_));
  }

 private:
  Backend& backend_;
  ParameterGradients sums_;
  std::vector<Link::Copy> copies_;
  Transfer transfer_;
};

/// Some packs' way through the layers and back. While one layer works, all that the next one needs
/// is on its way to the device, and what the one before has left is on its way to the host.
class Sweep {
 public:
  Sweep(const Model& model, std::span<const Pack> packs, const Adapter* adapter, Tape* tape)
      : model_(model), adapter_(adapter), ctx_(model.context(tape)), selections_(packs.size()) {
    int64_t tokens = 0;
    for (const Pack& pack : packs) {
      batches_.push_back(pack_batch(*ctx_.backend, pack.segments, pack.outputs, nullptr));
      states_.push_back(model.embed(ctx_.untaped(), batches_.back()).value);
      tokens += pack.rows;
    }
    const MixtureConfig& mixture = model.config().mixture;
    needs_most_experts_ = tokens * mixture.rule.top_k >= mixture.experts;
  }

  void run(const StatesVisitor& visit) {
    for (size_t layer = 0; layer < layers(); ++layer) {
      forward(layer);
    }
    selections_.clear();
    for (size_t pack = 0; pack < batches_.size(); ++pack) {
      const Var last = steps_.empty() ? Var{states_[pack]} : Var::tracked(states_[pack]);
      visit(pack, model_.final_norm(ctx_, last));
      if (ctx_.tape != nullptr) {
        ctx_.tape->backward();
      }
      states_[pack] = last.gradient.take();
    }
    while (!steps_.empty()) {
      backward();
    }
    returning_sums_.wait();
  }

 private:
  /// A layer that the backward pass will run again.
  struct Step {
    size_t layer = 0;
    Tensors trained;
    std::unique_ptr<Saved> inputs;
    std::shared_ptr<Saved> selections;  ///< null unless it reads an earlier layer's
    std::unique_ptr<NearSums> sums;
  };

  size_t layers() const { return model_.config().layers; }

  bool shares_selection(size_t layer) const {
    return model_.config().indexer && !model_.config().indexer->owners[layer];
  }

  /// Makes `block` the one in use, and sends for the one after it.
  void enter(size_t block, std::optional<size_t> next) const {
    const WeightStore& weights = model_.weights();
    weights.block(block);
    if (adapter_ != nullptr) {
      adapter_->fetch(block);
      if (next) {
        adapter_->prefetch(*next);
      }
    }
    if (needs_most_experts_) {
      weights.prefetch(block);
      if (next) {
        weights.prefetch(*next);
      }
    }
  }

  Tensors trained_values(size_t layer) const {
    Tensors values;
    const auto add = [&](const Matrix& matrix) {
      if (ctx_.gradient_of(matrix.source)) {
        values.push_back(matrix.source);
      }
    };
    const std::shared_ptr<const Block> block = model_.weights().block(layer);
    for (const auto& [name, matrix] : block->matrices) {
      add(matrix);
    }
    if (adapter_ != nullptr) {
      for (const auto& [name, lora] : adapter_->block(layer)) {
        add(lora.a);
        add(lora.b);
      }
    }
    return values;
  }

  /// Layers below all that is trained save nothing.
  void save_inputs(size_t layer) {
    Step step{layer, trained_values(layer)};
    if (step.trained.empty() && steps_.empty()) {
      return;
    }
    Backend& backend = *ctx_.backend;
    const bool offloaded = model_.memory().offload.activations && layer + 1 < layers();
    step.inputs = std::make_unique<Saved>(backend, states_, offloaded);
    if (shares_selection(layer)) {
      step.selections = !steps_.empty() && steps_.back().selections
                            ? steps_.back().selections
                            : std::make_shared<Saved>(backend, selections_, offloaded);
    }
    steps_.push_back(std::move(step));
  }

  void forward(size_t layer) {
    enter(layer, layer + 1);
    save_inputs(layer);
    for (size_t pack = 0; pack < batches_.size(); ++pack) {
      const Var input{states_[pack]};
      states_[pack] =
          model_.layer(ctx_.untaped(), batches_[pack], layer, input, selections_[pack], adapter_)
              .value;
    }
    if (!steps_.empty()) {
      steps_.back().inputs->settle();
      if (steps_.back().selections) {
        steps_.back().selections->settle();
      }
    }
  }

  void prefetch(Step& step) const {
    step.inputs->prefetch();
    if (step.selections) {
      step.selections->prefetch();
    }
    if (!step.sums) {
      step.sums = std::make_unique<NearSums>(*ctx_.backend, ctx_.tape->gradients(), step.trained);
    }
  }

  /// Takes the states' gradients through the last of the steps.
  void backward() {
    Step step = std::move(steps_.back());
    steps_.pop_back();
    const bool lowest = steps_.empty();
    prefetch(step);
    enter(step.layer, lowest ? std::nullopt : std::optional(step.layer - 1));
    if (!lowest) {
      prefetch(steps_.back());
    }

    Tape tape(step.sums->get(), false);
    Context ctx = ctx_;
    ctx.tape = &tape;
    for (size_t pack = 0; pack < batches_.size(); ++pack) {
      if (!states_[pack]) {
        continue;
      }
      Tensor selection = step.selections ? step.selections->get()[pack] : Tensor();
      const auto run = [&](const Context& inner, const Var& input) {
        return model_.layer(inner, batches_[pack], step.layer, input, selection, adapter_);
      };
      const Tensor& input = step.inputs->get()[pack];
      states_[pack] = differentiate(ctx, run, lowest ? Var{input} : Var::tracked(input),
                                    [&](const Tensor&) { return states_[pack]; });
    }
    returning_sums_.wait();
    returning_sums_ = step.sums->send_back();
  }

  const Model& model_;
  const Adapter* adapter_;
  Context ctx_;
  std::vector<Batch> batches_;
  Tensors states_;  ///< on the way back, their gradients
  Tensors selections_;
  bool needs_most_experts_ = false;
  std::vector<Step> steps_;
  Transfer returning_sums_;
};

}  // namespace

int64_t packs_per_sweep(int64_t packs, int64_t batch_tokens, int64_t sweep_tokens) {
  const int64_t most = std::max<int64_t>(sweep_tokens / std::max<int64_t>(batch_tokens, 1), 1);
  return packs > most ? ceil_div(packs, ceil_div(packs, most)) : std::max<int64_t>(packs, 1);
}

std::vector<std::span<const Pack>> sweeps_of(const Model& model, std::span<const Pack> packs,
                                             int64_t batch_tokens) {
  const int64_t tokens = model.memory().sweeps() ? model.memory().sweep_tokens : 0;
  const size_t most = packs_per_sweep(std::ssize(packs), batch_tokens, tokens);
  std::vector<std::span<const Pack>> sweeps;
  for (size_t first = 0; first < packs.size(); first += most) {
    sweeps.push_back(packs.subspan(first, std::min(most, packs.size() - first)));
  }
  return sweeps;
}

void run_packs(const Model& model, std::span<const Pack> packs, int64_t batch_tokens,
               const Adapter* adapter, Tape* tape, const StatesVisitor& visit) {
  if (!model.memory().sweeps()) {
    for (size_t index = 0; index < packs.size(); ++index) {
      const Pack& pack = packs[index];
      const Batch batch = pack_batch(model.backend(), pack.segments, pack.outputs, nullptr);
      visit(index, model.forward(model.context(tape), batch, adapter));
      if (tape != nullptr) {
        tape->backward();
      }
    }
    return;
  }
  model.check_adapters(adapter);
  for (const std::span<const Pack> some : sweeps_of(model, packs, batch_tokens)) {
    const size_t first = some.data() - packs.data();
    Sweep(model, some, adapter, tape).run([&](size_t index, const Var& states) {
      visit(first + index, states);
    });
  }
}

}  // namespace nybble
