#include "train/prediction.h"

#include <algorithm>
#include <numeric>

#include "core/random.h"
#include "engine/packs.h"
#include "models/family.h"
#include "ops/token_scores.h"

namespace nybble {
namespace {

/// A row's first step predicts the token this far beyond it.
constexpr int32_t kReach = 2;

/// Examples that share a pass. In every step, each has the same rows.
struct ChainPack {
  std::vector<const Example*> members;
  int64_t rows = 0;
};

int32_t rows_of(const Example& example) {
  return example.targets.empty() ? 0 : example.targets.back() - kReach + 1;
}

std::vector<ChainPack> pack_chains(std::span<const Example> examples, int64_t batch_tokens) {
  std::vector<ChainPack> packs;
  for (const Example& example : examples) {
    if (rows_of(example) <= 0) {
      continue;
    }
    if (packs.empty() || packs.back().rows + rows_of(example) > batch_tokens) {
      packs.emplace_back();
    }
    packs.back().members.push_back(&example);
    packs.back().rows += rows_of(example);
  }
  return packs;
}

/// The pack's rows, each with the token `shift` beyond it. Those past the end reach no target.
Batch shifted_batch(Backend& backend, const ChainPack& pack, int32_t shift) {
  std::vector<Token> tokens(pack.rows);
  std::vector<Segment> segments;
  std::span<Token> rest = tokens;
  for (const Example* example : pack.members) {
    const std::span<Token> own = rest.first(rows_of(*example));
    for (size_t row = 0; row < own.size() && row + shift < example->tokens.size(); ++row) {
      own[row] = example->tokens[row + shift];
    }
    segments.push_back({own});
    rest = rest.subspan(own.size());
  }
  std::vector<int32_t> all(pack.rows);
  std::iota(all.begin(), all.end(), 0);
  return pack_batch(backend, segments, all, nullptr);
}

struct Targets {
  std::vector<int32_t> rows;
  std::vector<Token> tokens;
};

/// What step `step`, from zero up, predicts.
Targets targets_of(const ChainPack& pack, int32_t step) {
  Targets targets;
  int32_t first_row = 0;
  for (const Example* example : pack.members) {
    for (const int32_t position : example->targets) {
      if (const int32_t row = position - kReach - step; row >= 0) {
        targets.rows.push_back(first_row + row);
        targets.tokens.push_back(example->tokens[position]);
      }
    }
    first_row += rows_of(*example);
  }
  return targets;
}

int64_t count_targets(std::span<const ChainPack> packs, int64_t depth) {
  int64_t count = 0;
  for (const ChainPack& pack : packs) {
    for (int32_t step = 0; step < depth; ++step) {
      count += std::ssize(targets_of(pack, step).rows);
    }
  }
  return count;
}

Var score_targets(const Context& ctx, const Model& model, const Var& states,
                  const Targets& targets) {
  Backend& backend = *ctx.backend;
  const auto logits = [&model](const Context& ctx, const Var& hidden) {
    return model.logits(ctx, hidden, nullptr);
  };
  return score_hidden(ctx, take_rows(ctx, states, backend.upload(targets.rows)),
                      {.logits = logits,
                       .vocabulary = model.config().vocabulary,
                       .tokens = backend.upload(targets.tokens),
                       .temperatures = backend.upload(std::vector(targets.rows.size(), 1.0F)),
                       .only_logprob_gradients = true});
}

/// With a tape, it also passes back the gradient of the mean of -log p.
std::vector<std::vector<float>> run_chains(const PredictionLayer& layer,
                                           std::span<const Example> examples,
                                           const PredictionOptions& options, Tape* tape) {
  require(options.depth > 0, "a chain's depth must be positive, not ", options.depth);
  const Model& model = layer.model();
  Backend& backend = model.backend();
  const Context ctx = model.context(tape);
  check_examples(model, examples);
  const std::vector<ChainPack> packs = pack_chains(examples, options.batch_tokens);
  const auto total = static_cast<float>(count_targets(packs, options.depth));

  std::vector<std::vector<float>> logprobs(options.depth);
  for (const ChainPack& pack : packs) {
    Var states = model.forward(ctx.untaped(), shifted_batch(backend, pack, 0), options.adapter);
    for (int32_t step = 0; step < options.depth; ++step) {
      const Targets targets = targets_of(pack, step);
      const int64_t count = std::ssize(targets.rows);
      if (count == 0) {
        break;
      }
      states = layer.forward(ctx, shifted_batch(backend, pack, step + 1), states);
      const Var scores = score_targets(ctx, model, states, targets);
      std::ranges::copy(backend.download<float>(scores.value.row_range(0, 1)),
                        std::back_inserter(logprobs[step]));
      if (tape != nullptr) {
        std::vector<float> derivatives(scores.value.size());
        std::fill_n(derivatives.begin(), count, -1 / total);
        scores.gradient.add(backend, backend.upload(derivatives));
      }
    }
    if (tape != nullptr) {
      tape->backward();
    }
  }
  return logprobs;
}

/// One block of parameters, which start as those of a random checkpoint would.
class UntrainedWeights : public WeightStore {
 public:
  UntrainedWeights(const Model& model, const BlockSpec& spec, uint64_t seed,
                   Parameters& parameters) {
    Backend& backend = model.backend();
    for (const TensorSpec& tensor : spec.tensors) {
      std::vector<std::string> names;
      names.reserve(tensor.count);
      for (int64_t expert = 0; expert < tensor.count; ++expert) {
        names.push_back(parameter_name(spec, tensor, expert));
      }
      std::vector<float> values(tensor.shape.size(), tensor.role == Role::gain ? 1 : 0);
      if (tensor.is_vector()) {
        block_->vectors[tensor.name] = parameters.add_vector(backend, names[0], tensor.shape.cols);
        parameters.write(backend, names[0], values);
        continue;
      }
      const Tensor stacked = parameters.add_matrices(backend, names, tensor.shape);
      block_->matrices[tensor.name] = {backend.view_weight(stacked, tensor.count), stacked};
      for (const std::string& name : names) {
        Random random(named_seed(seed, name));
        std::ranges::generate(values,
                              [&] { return model.config().initializer_range * random.normal(); });
        parameters.write(backend, name, values);
      }
    }
  }

  std::shared_ptr<const Block> block(size_t /*index*/) const override { return block_; }
  int64_t bytes() const override { return block_->bytes(); }

 private:
  std::shared_ptr<Block> block_ = std::make_shared<Block>();
};

std::unique_ptr<WeightStore> starting_weights(const Model& model, uint64_t seed,
                                              Parameters& parameters) {
  require(model.ranks().size() == 1, "a prediction layer is trained on one rank");
  const TensorTable table = prediction_table(model.config());
  if (const std::unique_ptr<Checkpoint> stored = open_prediction_layer(model)) {
    return load_resident(model.backend(), *stored, table, &parameters);
  }
  return std::make_unique<UntrainedWeights>(model, table.blocks.front(), seed, parameters);
}

}  // namespace

std::vector<std::vector<float>> score_predictions(const PredictionLayer& layer,
                                                  std::span<const Example> examples,
                                                  const PredictionOptions& options) {
  return run_chains(layer, examples, options, nullptr);
}

PredictionTrainer::PredictionTrainer(const Model& model, const PredictionOptions& options,
                                     const AdamWOptions& optimizer, uint64_t seed)
    : options_(options),
      parameters_(model.context().activations, true),
      layer_(model, starting_weights(model, seed, parameters_)),
      gradients_(model.backend(), parameters_.all()),
      optimizer_(model.backend(), parameters_, optimizer) {}

SftMetrics PredictionTrainer::compute_gradients(std::span<const Example> examples) {
  gradients_.zero(layer_.model().backend());
  Tape tape(gradients_, false);
  SftMetrics metrics;
  for (const std::vector<float>& logprobs : run_chains(layer_, examples, options_, &tape)) {
    metrics.loss -= std::accumulate(logprobs.begin(), logprobs.end(), 0.0);
    metrics.tokens += std::ssize(logprobs);
  }
  require(metrics.tokens > 0, "none of the ", examples.size(),
          " examples has a token to train beyond its second");
  metrics.loss /= static_cast<double>(metrics.tokens);
  return metrics;
}

SftMetrics PredictionTrainer::step(std::span<const Example> examples, float learning_rate) {
  SftMetrics metrics = compute_gradients(examples);
  metrics.gradient_norm = optimizer_.step(gradients_, learning_rate);
  return metrics;
}

}  // namespace nybble
