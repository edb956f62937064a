#include "compress/comparison.h"

namespace nybble {
namespace {

/// The options of the first or the second of two passes.
LayerPassOptions half_of(LayerPassOptions options, int64_t half) {
  if (!options.work.empty()) {
    options.work /= half == 0 ? "reference" : "candidate";
  }
  if (options.on_progress) {
    options.on_progress = [report = options.on_progress, half](int64_t done, int64_t total) {
      report(half * total + done, 2 * total);
    };
  }
  return options;
}

Tensor final_states(const Model& model, const Tensor& hidden, const std::vector<int32_t>& rows) {
  const Context ctx = model.context();
  return model.final_norm(ctx, take_rows(ctx, {hidden}, ctx.backend->upload(rows))).value;
}

}  // namespace

DivergenceSummary compare_checkpoints(const std::filesystem::path& reference,
                                      const std::filesystem::path& candidate,
                                      const std::vector<std::vector<Token>>& sequences,
                                      const LayerPassOptions& options) {
  LayerPass first(reference, sequences, half_of(options, 0));
  LayerPass second(candidate, sequences, half_of(options, 1));
  first.advance_to(first.model().config().layers);
  second.advance_to(second.model().config().layers);

  std::vector<Divergences> results;
  for (size_t index = 0; index < first.batch_count(); ++index) {
    const PassBatch batch = first.load(index);
    std::vector<int32_t> rows;
    std::vector<Token> targets;
    int32_t row = 0;
    for (const std::vector<Token>& sequence : batch.sequences) {
      for (size_t next = 1; next < sequence.size(); ++next) {
        rows.push_back(row++);
        targets.push_back(sequence[next]);
      }
      ++row;
    }
    if (!rows.empty()) {
      results.push_back(divergences_of_states(
          {&first.model()}, final_states(first.model(), batch.hidden, rows), {&second.model()},
          final_states(second.model(), second.load(index).hidden, rows), targets));
    }
  }
  return summarize(results);
}

}  // namespace nybble
