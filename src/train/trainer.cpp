#include "train/trainer.h"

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
      gradients_(model.backend(), parameters_->all()),
      optimizer_(model.backend(), *parameters_, options.optimizer) {
  require(options.batch_tokens > 0, "batch_tokens must be positive, not ", options.batch_tokens);
}

Tape Trainer::start_gradients() {
  gradients_.zero(model_->backend());
  return {gradients_, options_.recompute};
}

void Trainer::compute_gradients(std::span<const Example> examples, float temperature,
                                const ScoreCallback& loss, bool entropy_gradients) {
  Tape tape = start_gradients();
  ScoringOptions options = scoring(temperature);
  options.entropy_gradients = entropy_gradients;
  visit_scores(*model_, examples, options, &tape, loss);
}

}  // namespace nybble
