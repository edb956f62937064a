#include "train/distill.h"

#include "engine/deal.h"
#include "engine/sweep.h"

namespace nybble {
namespace {

/// Takes a pack's final states through the head, a chunk at a time. The loss is a plain sum over
/// targets, so with a tape each chunk's gradient is passed back while its logits exist.
class HeadPass {
 public:
  HeadPass(const AdaptedModel& student, const Context& ctx, float weight)
      : student_(student), ctx_(ctx), weight_(weight) {}

  void run(const Var& states, const Pack& pack, const Teacher::Judge& judge) {
    const Tensor dstates = ctx_.tape != nullptr ? ctx_.backend->empty_like(states.value) : Tensor();
    for (const RowRange rows : head_chunks(*student_.model, states.rows())) {
      const auto compare = [&](const Tensor& logits) {
        Tensor gradient = dstates ? ctx_.empty(logits.shape()) : Tensor();
        const auto targets = std::span(pack.targets).subspan(rows.begin, rows.count);
        figures_.append(judge(rows.begin, {ctx_.backend, logits, targets, gradient, weight_}));
        return gradient;
      };
      const Tensor chunk = states.value.row_range(rows.begin, rows.count);
      if (dstates) {
        ctx_.backend->convert(differentiate(ctx_, head(), Var::tracked(chunk), compare),
                              dstates.row_range(rows.begin, rows.count));
      } else {
        compare(student_.logits(chunk));
      }
    }
    if (dstates) {
      states.gradient.add(*ctx_.backend, dstates);
    }
  }

  const Divergences& figures() const { return figures_; }

 private:
  VarFunction head() const {
    return [this](const Context& ctx, const Var& states) {
      return student_.model->logits(ctx, states, student_.adapter);
    };
  }

  AdaptedModel student_;
  Context ctx_;
  float weight_;
  Divergences figures_;
};

Divergences compare(const AdaptedModel& student, const Teacher& teacher,
                    std::span<const Example> examples, int64_t batch_tokens, Tape* tape) {
  const Model& model = *student.model;
  check_examples(model, examples);
  teacher.check(model, examples);
  size_t targets = 0;
  for (const Example& example : examples) {
    targets += example.targets.size();
  }
  require(targets > 0, "none of the ", examples.size(), " examples has a token to train");

  const Context ctx = model.context(tape);
  HeadPass head(student, ctx, 1 / static_cast<float>(targets));
  const Deal deal(model, examples, batch_tokens);
  for (const std::span<const Pack> packs : sweeps_of(model, deal.packs(), batch_tokens)) {
    const std::vector<Teacher::Judge> judges = teacher.prepare(examples, packs, batch_tokens);
    run_packs(
        model, packs, batch_tokens, student.adapter, tape,
        [&](size_t index, const Var& states) { head.run(states, packs[index], judges[index]); });
  }
  const Divergences& own = head.figures();
  return {deal.collect(own.kl), deal.collect(own.reference_logprobs), deal.collect(own.logprobs),
          deal.collect(own.agreements)};
}

}  // namespace

Divergences distill_gradients(Trainer& trainer, const Teacher& teacher,
                              std::span<const Example> examples) {
  Tape tape = trainer.start_gradients();
  const ScoringOptions options = trainer.scoring();
  return compare({&trainer.model(), options.adapter}, teacher, examples, options.batch_tokens,
                 &tape);
}

Divergences distill_loss(const AdaptedModel& student, const Teacher& teacher,
                         std::span<const Example> examples, int64_t batch_tokens) {
  return compare(student, teacher, examples, batch_tokens, nullptr);
}

}  // namespace nybble
