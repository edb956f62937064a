#include "compress/prune_saliency.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "compress/pass_team.h"
#include "models/prediction_layer.h"

namespace nybble {
namespace {

/// Sums over one layer's tokens, in their order, so that batching changes no bit.
class SaliencyObserver : public Observer {
 public:
  explicit SaliencyObserver(int64_t experts) : tokens_(experts), sums_(experts) {}

  void experts(const Context& ctx, size_t block, const Routing& routing,
               const Tensor& outputs) override {
    Backend& backend = *ctx.backend;
    const Tensor norms = backend.empty(DType::f32, {1, outputs.rows()});
    backend.row_norms(outputs, norms, backend.empty_like(norms));

    std::vector<float> weighted = backend.download<float>(norms);
    const std::vector<float> gates = backend.download<float>(routing.gates.value);
    const std::vector<int32_t> rows = backend.download<int32_t>(routing.order.rows);
    for (size_t choice = 0; choice < rows.size(); ++choice) {
      weighted[rows[choice]] *= gates[choice];
    }
    const std::vector<int32_t> offsets = backend.download<int32_t>(routing.order.offsets);
    for (size_t expert = 0; expert < sums_.size(); ++expert) {
      tokens_[expert] += offsets[expert + 1] - offsets[expert];
      sums_[expert] = std::accumulate(weighted.begin() + offsets[expert],
                                      weighted.begin() + offsets[expert + 1], sums_[expert]);
      require(std::isfinite(sums_[expert]), "the output of expert ", expert, " in layer ", block,
              " is not finite: weights in that layer or below it are damaged");
    }
  }

  LayerStatistics result(const Communicator& ranks) const {
    const size_t experts = sums_.size();
    const std::vector<int64_t> tokens = ranks.all_gather_values(tokens_);
    const std::vector<double> sums = ranks.all_gather_values(sums_);
    LayerStatistics total{std::vector<int64_t>(experts), std::vector<double>(experts)};
    for (size_t index = 0; index < sums.size(); ++index) {
      total.tokens[index % experts] += tokens[index];
      total.saliency[index % experts] += sums[index];
    }
    for (size_t expert = 0; expert < experts; ++expert) {
      total.saliency[expert] /= static_cast<double>(std::max<int64_t>(total.tokens[expert], 1));
    }
    return total;
  }

 private:
  std::vector<int64_t> tokens_;
  std::vector<double> sums_;
};

/// As in a first draft step: each of the trunk's final states, with the token that follows it.
void run_prediction_layer(LayerPass& pass, Observer& observer,
                          const std::function<void()>& on_batch) {
  const Model& model = pass.model();
  const PredictionLayer layer(model);
  Context ctx = model.context();
  ctx.observer = &observer;
  pass.for_each_batch([&](const PassBatch& trunk) {
    std::vector<Segment> segments;
    std::vector<int32_t> rows;
    int32_t row = 0;
    for (const std::vector<Token>& sequence : trunk.sequences) {
      segments.push_back({std::span(sequence).subspan(1)});
      for (size_t next = 1; next < sequence.size(); ++next) {
        rows.push_back(row++);
      }
      ++row;
    }
    const Var states =
        model.final_norm(ctx, take_rows(ctx, {trunk.hidden}, ctx.backend->upload(rows)));
    std::iota(rows.begin(), rows.end(), 0);
    layer.forward(ctx, pack_batch(*ctx.backend, segments, rows, nullptr), states);
    if (on_batch) {
      on_batch();
    }
  });
}

}  // namespace

LayerStatistics measure_next_experts(LayerPass& pass, const Communicator& ranks,
                                     const std::function<void()>& on_batch) {
  SaliencyObserver observer(pass.model().config().mixture.experts);
  if (pass.finished()) {
    run_prediction_layer(pass, observer, on_batch);
  } else {
    pass.run(&observer);
  }
  return observer.result(ranks);
}

ExpertStatistics measure_experts(const std::filesystem::path& folder,
                                 const std::vector<std::vector<Token>>& sequences,
                                 bool prediction_layer, const LayerPassOptions& options) {
  const ModelConfig config = read_model_config(folder);
  const std::filesystem::path partial = options.work / "partial.json";
  const std::filesystem::path whole = options.work / "whole.json";
  if (is_present(whole)) {
    return read_statistics(whole, options.job, config.mixture.experts);
  }
  ExpertStatistics statistics{.model = options.job, .sequences = std::ssize(sequences)};
  for (const std::vector<Token>& sequence : sequences) {
    require(sequence.size() >= 2, "every calibration sequence needs at least two tokens");
    statistics.tokens += std::ssize(sequence);
  }

  LayerPassOptions pass_options = options;
  pass_options.work /= "pass";
  make_folder(pass_options.work);
  const PassTeam team(folder, sequences, pass_options);
  LayerPass& pass = team.pass();
  const auto measure = [&] {
    team.order({{"task", "experts"}});
    return measure_next_experts(pass, team.ranks(), [&] {
      if (options.on_progress) {
        options.on_progress(1, 1);  // the caller may cancel here too
      }
    });
  };
  if (pass.layer() > 0) {
    statistics = read_statistics(partial, options.job, config.mixture.experts);
  }
  while (!pass.finished()) {
    const LayerStatistics layer = measure();
    if (config.mixture.layers[pass.layer()]) {
      statistics.layers[static_cast<int64_t>(pass.layer())] = layer;
    }
    write_statistics(partial, statistics);
    pass.commit();
  }
  if (prediction_layer) {
    statistics.layers[config.layers] = measure();
  }
  write_statistics(whole, statistics);
  team.dismiss();
  remove_all(pass_options.work);
  return statistics;
}

}  // namespace nybble
