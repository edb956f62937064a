#include "engine/scoring.h"

#include <algorithm>
#include <cmath>

#include "engine/deal.h"
#include "engine/sweep.h"
#include "ops/token_scores.h"

namespace nybble {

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
  check_examples(model, examples);
  const Context ctx = model.context(tape);
  Backend& backend = model.backend();
  const auto logits = [&](const Context& ctx, const Var& hidden) {
    return model.logits(ctx, hidden, options.adapter);
  };

  const Deal deal(model, examples, options.batch_tokens);
  const auto score_pack = [&](size_t number, const Var& states) {
    const Pack& pack = deal.packs()[number];
    const size_t count = pack.targets.size();
    const FusedHead head{.logits = logits,
                         .vocabulary = model.config().vocabulary,
                         .tokens = backend.upload(pack.targets),
                         .temperatures = backend.upload(std::vector(count, options.temperature)),
                         .only_logprob_gradients =
                             !options.entropy_gradients && !model.may_train_head(options.adapter)};
    const Var scores = score_hidden(ctx, states, head);

    const std::vector<float> derivatives =
        deal.visit(number, backend.download<float>(scores.value), visit);
    if (tape != nullptr) {
      require(
          options.entropy_gradients || std::ranges::all_of(std::span(derivatives).subspan(count),
                                                           [](float x) { return x == 0; }),
          "the loss has derivatives by the entropies, so it must ask for entropy_gradients");
      scores.gradient.add(backend, backend.upload(derivatives));
    }
  };
  run_packs(model, deal.packs(), options.batch_tokens, options.adapter, tape, score_pack);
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
