#include "engine/scoring.h"

#include <algorithm>
#include <cmath>

#include "ops/token_scores.h"

namespace nybble {
namespace {

void check(const Model& model, const Example& example, size_t index) {
  const std::string what = str("sequence ", index + 1);
  model.check_sequence(example.tokens, what);
  int32_t previous = 0;
  for (const int32_t target : example.targets) {
    require(target > previous && target < std::ssize(example.tokens), what, " has ",
            example.tokens.size(), " tokens, and cannot have a target at ", target, " after ",
            previous);
    previous = target;
  }
}

/// Examples that share a pass.
struct Pack {
  std::vector<size_t> members;
  std::vector<Segment> segments;
  std::vector<int32_t> outputs;
  std::vector<Token> targets;
  int32_t rows = 0;

  /// The last target and what follows it predict nothing, and are left out.
  void add(const Example& example, size_t index) {
    members.push_back(index);
    segments.push_back({std::span(example.tokens).first(example.targets.back())});
    for (const int32_t position : example.targets) {
      outputs.push_back(rows + position - 1);
      targets.push_back(example.tokens[position]);
    }
    rows += example.targets.back();
  }
};

std::vector<Pack> pack_examples(std::span<const Example> examples, int64_t batch_tokens) {
  std::vector<Pack> packs;
  for (size_t index = 0; index < examples.size(); ++index) {
    const Example& example = examples[index];
    if (example.targets.empty()) {
      continue;
    }
    if (packs.empty() || packs.back().rows + example.targets.back() > batch_tokens) {
      packs.emplace_back();
    }
    packs.back().add(example, index);
  }
  return packs;
}

}  // namespace

Example Example::from(std::vector<Token> tokens, int64_t first) {
  Example example{std::move(tokens)};
  for (int64_t position = first; position < std::ssize(example.tokens); ++position) {
    example.targets.push_back(static_cast<int32_t>(position));
  }
  return example;
}

void visit_scores(const Model& model, std::span<const Example> examples,
                  const ScoringOptions& options, Tape* tape, const ScoreCallback& visit) {
  require(std::isfinite(options.temperature) && options.temperature > 0,
          "scoring needs a positive temperature, not ", options.temperature);
  for (size_t index = 0; index < examples.size(); ++index) {
    check(model, examples[index], index);
  }
  const Context ctx = model.context(tape);
  Backend& backend = model.backend();
  const auto logits = [&](const Context& ctx, const Var& hidden) {
    return model.logits(ctx, hidden, options.adapter);
  };

  for (const Pack& pack : pack_examples(examples, options.batch_tokens)) {
    const size_t count = pack.targets.size();
    const Batch batch = pack_batch(backend, pack.segments, pack.outputs, nullptr);
    const FusedHead head{.logits = logits,
                         .vocabulary = model.config().vocabulary,
                         .tokens = backend.upload(pack.targets),
                         .temperatures = backend.upload(std::vector(count, options.temperature)),
                         .only_logprob_gradients =
                             !options.entropy_gradients && !model.may_train_head(options.adapter)};
    const Var scores = score_hidden(ctx, model.forward(ctx, batch, options.adapter), head);

    const std::vector<float> figures = backend.download<float>(scores.value);
    std::vector<float> derivatives(figures.size());
    size_t offset = 0;
    for (const size_t index : pack.members) {
      const size_t size = examples[index].targets.size();
      visit(index, {{&figures[offset], size}, {&figures[count + offset], size}},
            {{&derivatives[offset], size}, {&derivatives[count + offset], size}});
      offset += size;
    }
    if (tape != nullptr) {
      require(
          options.entropy_gradients || std::ranges::all_of(std::span(derivatives).subspan(count),
                                                           [](float x) { return x == 0; }),
          "the loss has derivatives by the entropies, so it must ask for entropy_gradients");
      scores.gradient.add(backend, backend.upload(derivatives));
      tape->backward();
    }
  }
}

std::vector<std::vector<float>> score(const Model& model, std::span<const Example> examples,
                                      const ScoringOptions& options) {
  std::vector<std::vector<float>> logprobs(examples.size());
  visit_scores(
      model, examples, options, nullptr, [&](size_t example, TargetScores scores, TargetGradients) {
        require(std::ranges::all_of(scores.logprobs, [](float x) { return std::isfinite(x); }),
                "the model's logits for sequence ", example + 1,
                " are not finite: its weights or its adapter's are damaged");
        logprobs[example].assign(scores.logprobs.begin(), scores.logprobs.end());
      });
  return logprobs;
}

}  // namespace nybble
