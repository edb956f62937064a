#include "engine/divergence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/sweep.h"

namespace nybble {
namespace {

/// A tensor of `from`'s that `to` may read, if it has finished before the tensor is released.
Tensor handed_over(Backend& from, const Tensor& tensor, Backend& to) {
  if (&from == &to) {
    return tensor;
  }
  if (from.device() == to.device()) {
    from.synchronize();
    return tensor;
  }
  return to.upload(from.download<float>(tensor)).with_cols(tensor.cols());
}

void require_finite(std::span<const float> logprobs, const char* whose) {
  require(std::ranges::all_of(logprobs, [](float x) { return std::isfinite(x); }), "the logits of ",
          whose, " are not finite: its weights or its adapter's are damaged");
}

template <typename T>
double sum_of(const std::vector<T>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

std::vector<Tensor> AdaptedModel::states(std::span<const Pack> packs, int64_t batch_tokens) const {
  std::vector<Tensor> all;
  run_packs(*model, packs, batch_tokens, adapter, nullptr,
            [&](size_t /*pack*/, const Var& states) { all.push_back(states.value); });
  return all;
}

Tensor AdaptedModel::logits(const Tensor& states) const {
  return model->logits(model->context(), {states}, adapter).value;
}

void Divergences::append(const Divergences& more) {
  const auto extend = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  extend(kl, more.kl);
  extend(reference_logprobs, more.reference_logprobs);
  extend(logprobs, more.logprobs);
  extend(agreements, more.agreements);
}

Divergences Divergences::slice(size_t begin, size_t count) const {
  const auto part = [&]<typename T>(const std::vector<T>& all) {
    return std::vector<T>(all.begin() + begin, all.begin() + begin + count);
  };
  return {part(kl), part(reference_logprobs), part(logprobs), part(agreements)};
}

DivergenceSummary summarize(std::span<const Divergences> parts) {
  DivergenceSummary sums;
  for (const Divergences& part : parts) {
    sums.tokens += std::ssize(part.kl);
    sums.kl += sum_of(part.kl);
    sums.top1_agreement += sum_of(part.agreements);
    sums.reference_loss -= sum_of(part.reference_logprobs);
    sums.loss -= sum_of(part.logprobs);
  }
  require(sums.tokens > 0, "no sequence has two tokens, so there is nothing to predict");
  for (double* mean : {&sums.kl, &sums.top1_agreement, &sums.reference_loss, &sums.loss}) {
    *mean /= static_cast<double>(sums.tokens);
  }
  return sums;
}

std::vector<Divergences> divergences(const AdaptedModel& reference, const AdaptedModel& candidate,
                                     std::span<const Example> examples, int64_t batch_tokens) {
  require_one_vocabulary(*reference.model, *candidate.model);
  check_examples(*reference.model, examples);
  check_examples(*candidate.model, examples);
  std::vector<Divergences> results(examples.size());
  const std::vector<Pack> all = pack_examples(examples, batch_tokens);
  for (const std::span<const Pack> packs : sweeps_of(*reference.model, all, batch_tokens)) {
    const std::vector<Tensor> reference_states = reference.states(packs, batch_tokens);
    const auto compare = [&](size_t number, const Var& states) {
      const Pack& pack = packs[number];
      const Divergences figures = divergences_of_states(reference, reference_states[number],
                                                        candidate, states.value, pack.targets);
      size_t begin = 0;
      for (const size_t index : pack.members) {
        results[index] = figures.slice(begin, examples[index].targets.size());
        begin += examples[index].targets.size();
      }
    };
    run_packs(*candidate.model, packs, batch_tokens, candidate.adapter, nullptr, compare);
  }
  return results;
}

Divergences divergences_of_states(const AdaptedModel& reference, const Tensor& reference_states,
                                  const AdaptedModel& candidate, const Tensor& states,
                                  std::span<const Token> targets) {
  require_one_vocabulary(*reference.model, *candidate.model);
  require(reference_states.rows() == std::ssize(targets) && states.rows() == std::ssize(targets),
          "divergence: ", reference_states.rows(), " and ", states.rows(), " states for ",
          targets.size(), " targets");
  Divergences figures;
  for (const auto [begin, count] : head_chunks(*candidate.model, states.rows())) {
    figures.append(compare_logits(reference, reference_states.row_range(begin, count),
                                  {.backend = &candidate.model->backend(),
                                   .logits = candidate.logits(states.row_range(begin, count)),
                                   .targets = targets.subspan(begin, count)}));
  }
  require_finite(figures.logprobs, "the model");
  return figures;
}

void require_one_vocabulary(const Model& reference, const Model& candidate) {
  require(reference.config().vocabulary == candidate.config().vocabulary,
          "models with vocabularies of ", reference.config().vocabulary, " and ",
          candidate.config().vocabulary, " tokens cannot be compared");
}

std::vector<RowRange> head_chunks(const Model& model, int64_t rows) {
  // Each model's logits take about 128 MiB, or more if a wide head would be read too often.
  constexpr int64_t kLogits = int64_t{1} << 25;
  constexpr int64_t kTile = 128;
  const int64_t wanted = std::max(kLogits / model.config().vocabulary, model.config().hidden / 6);
  const int64_t step = std::clamp<int64_t>(wanted / kTile, 1, 16) * kTile;
  std::vector<RowRange> chunks;
  for (int64_t begin = 0; begin < rows; begin += step) {
    chunks.push_back({begin, std::min(step, rows - begin)});
  }
  return chunks;
}

std::vector<float> CandidateLogits::logprobs() const {
  const Shape column{logits.rows(), 1};
  const Tensor picked = backend->empty(DType::f32, column);
  backend->pick_logprobs(
      {logits, backend->upload(std::vector(targets.begin(), targets.end())).with_cols(1),
       backend->upload(std::vector(logits.rows(), 1.0F))},
      picked, backend->empty(DType::f32, column));
  return backend->download<float>(picked);
}

std::vector<Token> CandidateLogits::likeliest(int64_t count) const {
  const Tensor tokens = backend->empty(DType::i32, {logits.rows(), count});
  backend->top_tokens(logits, tokens);
  return backend->download<Token>(tokens);
}

Divergences compare_logits(const AdaptedModel& reference, const Tensor& reference_states,
                           const CandidateLogits& candidate) {
  Backend& backend = *candidate.backend;
  const CandidateLogits theirs{.backend = &backend,
                               .logits = handed_over(reference.model->backend(),
                                                     reference.logits(reference_states), backend),
                               .targets = candidate.targets};
  const Tensor kl = backend.empty(DType::f32, {1, candidate.logits.rows()});
  backend.divergence(
      {.targets = theirs.logits, .logits = candidate.logits, .gradient_scale = candidate.weight},
      kl, candidate.gradient);

  Divergences figures{backend.download<float>(kl), theirs.logprobs(), candidate.logprobs()};
  require_finite(figures.reference_logprobs, "the reference model");
  std::ranges::transform(theirs.likeliest(1), candidate.likeliest(1),
                         std::back_inserter(figures.agreements), std::equal_to());
  return figures;
}

}  // namespace nybble
