#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "train/non_finite.h"

namespace nybble {
namespace {

Parameters& parameters_to_train(Model& model, Adapter* adapter) {
  if (adapter == nullptr) {
    require(model.parameters().trainable(),
            "there is nothing to train: give an adapter, or load the model as trainable");
    return model.parameters();
  }
  require(adapter->parameters().trainable(), "the adapter was not loaded as trainable");
  return adapter->parameters();
}

}  // namespace

Trainer::Trainer(Model& model, Adapter* adapter, const TrainerOptions& options)
    : Trainer(model, adapter, parameters_to_train(model, adapter), options) {}

Trainer::Trainer(const Model& model, const Adapter* adapter, Parameters& parameters,
                 const TrainerOptions& options)
    : model_(&model),
      adapter_(adapter),
      options_(options),
      parameters_(&parameters),
      gradients_(model.backend(), parameters_->all(), parameters.offload().gradients),
      optimizer_(model.backend(), *parameters_, options.optimizer) {
  require(model.memory().exact, "a model that leaves experts to the CPU cannot be trained");
  require(options.batch_tokens > 0, "batch_tokens must be positive, not ", options.batch_tokens);
}

Tape Trainer::start_gradients() {
  gradients_.zero(model_->backend());
  pending_ = true;
  forward_fault_.clear();
  return {gradients_, options_.recompute};
}

void Trainer::compute_gradients(std::span<const Example> examples, float temperature,
                                const ScoreCallback& loss, bool entropy_gradients) {
  pending_ = false;
  add_gradients(examples, temperature, loss, entropy_gradients);
}

void Trainer::add_gradients(std::span<const Example> examples, float temperature,
                            const ScoreCallback& loss, bool entropy_gradients) {
  Tape tape = pending_ ? Tape(gradients_, options_.recompute) : start_gradients();
  ScoringOptions options = scoring(temperature);
  options.entropy_gradients = entropy_gradients;
  std::optional<size_t> spoiled;
  const auto checked_loss = [&](size_t index, TargetScores scores, TargetGradients gradients) {
    loss(index, scores, gradients);
    if (!all_finite(scores.logprobs)) {
      spoiled = spoiled.value_or(index);
    } else if (forward_fault_.empty() &&
               !(all_finite(gradients.logprobs) && all_finite(gradients.entropies))) {
      forward_fault_ = str("in the loss's derivatives for sequence ", index + 1);
    }
  };
  pending_ = false;  // If this fails, the sums hold an unknown part of it, and are dropped.
  visit_scores(*model_, examples, options, &tape, checked_loss);
  pending_ = true;
  if (spoiled) {
    forward_fault_ = str("in the forward pass of sequence ", *spoiled + 1, ", ",
                         find_non_finite_state(*model_, adapter_, examples[*spoiled].tokens));
  }
}

std::map<std::string, std::vector<float>> Trainer::whole_gradients() const {
  Backend& backend = model_->backend();
  std::map<std::string, std::vector<float>> whole;
  for (const Parameter& parameter : parameters_->all()) {
    Tensor sum = gradients_.find(parameter.value);
    if (parameter.placement && pending_) {
      const Tensor part = backend.empty_like(sum);
      backend.convert(sum, part);
      sum = parameter.placement->copies().sum(part);
    }
    for (size_t index = 0; index < parameter.whole_names.size(); ++index) {
      whole[parameter.whole_names[index]] = parameter.gather(backend, sum, index);
    }
  }
  return whole;
}

double Trainer::update(float learning_rate) {
  require(pending_, "there is no gradient to take a step with: run a backward pass first");
  pending_ = false;
  fault_.clear();
  gradients_.add_copies(model_->backend(), parameters_->all());
  const AdamW::Norms norms = optimizer_.measure(gradients_);
  if (std::isfinite(norms.total)) {
    optimizer_.step(gradients_, learning_rate, norms.total);
    return norms.total;
  }
  fault_ = forward_fault_.empty() ? find_non_finite_gradient(*parameters_, norms.squares)
                                  : forward_fault_;
  require(options_.skip_non_finite, "the gradient of step ", optimizer_.steps() + 1,
          " is not finite, so the step was not taken. It arose ", fault_);
  return norms.total;
}

}  // namespace nybble
