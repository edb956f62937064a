#include "compress/prune.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "compress/comparison.h"
#include "compress/derived.h"
#include "compress/prune_config.h"
#include "compress/prune_saliency.h"
#include "compress/prune_tensors.h"
#include "compress/streamed_model.h"
#include "compress/tensor_names.h"
#include "core/random.h"
#include "models/family.h"
#include "models/inventory.h"
#include "models/prediction_layer.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// The tensors under their files' names, with stacked experts still stacked.
TensorMap file_tensors_of(const Checkpoint& checkpoint) {
  TensorMap tensors;
  for (const std::string& name : checkpoint.files()) {
    const SafetensorsFile file(checkpoint.folder() / name);
    tensors.insert(file.tensors().begin(), file.tensors().end());
  }
  return tensors;
}

/// A module's weight and scales are one step, and so share a shard.
std::vector<WriteStep> write_steps(const std::vector<PrunedTensor>& tensors) {
  std::map<std::string, std::vector<const PrunedTensor*>> modules;
  for (const PrunedTensor& tensor : tensors) {
    modules[owner_of(tensor.header.name)].push_back(&tensor);
  }
  std::vector<WriteStep> steps;
  for (const auto& [module, members] : modules) {
    WriteStep& step = steps.emplace_back();
    for (const PrunedTensor* tensor : members) {
      step.outputs.push_back(tensor->header);
      step.inputs.push_back(tensor->source);
    }
    step.write = [members = members](ShardWriter& writer) {
      for (const PrunedTensor* tensor : members) {
        tensor->append_to(writer);
      }
      return Figures();
    };
  }
  return steps;
}

/// The part of the whole that the chosen entries make up.
template <typename T>
double share(const std::vector<T>& values, const std::vector<int64_t>& chosen) {
  double part = 0;
  for (const int64_t index : chosen) {
    part += static_cast<double>(values[index]);
  }
  const double whole = std::accumulate(values.begin(), values.end(), 0.0);
  return whole > 0 ? part / whole : 1;
}

class Pruner {
 public:
  Pruner(const fs::path& source, const PruneOptions& options)
      : options_(options),
        config_(read_model_config(source)),
        source_(open_source(source, tensor_table(config_))),
        tensors_(file_tensors_of(source_)) {
    check_keep(config_.mixture, options.keep);
    require(!options.sequences.empty() || !options.statistics.empty() ||
                options.method == PruneMethod::random,
            name_of(options.method), " needs --data to measure the experts on, or --statistics");
    check_inventory(source_, tensor_table(config_));
    record_ = first_experts();
  }

  Json run(const fs::path& folder) {
    std::vector<fs::path> inputs;
    if (!options_.statistics.empty()) {
      inputs.push_back(options_.statistics);
    }
    DerivedCheckpoint out(source_, folder, {job(), inputs, options_.shards, progress("writing")});
    int64_t output_bytes = 0;
    for (const PrunedTensor& tensor : prune_tensors(tensors_, record_)) {
      output_bytes += tensor.header.bytes();
    }
    out.require_space(output_bytes);

    find_statistics(out.scratch() / "measuring");
    choose();
    out.write(write_steps(prune_tensors(tensors_, record_)));
    describe(out);
    Json report = choice_report();
    if (!options_.held_out.empty()) {
      report["held_out"] = compare(out);
    }
    report.update(out.commit());
    return report;
  }

 private:
  /// Until the choice is made, every layer that has experts in the files keeps its first ones.
  PruningRecord first_experts() const {
    std::vector<int64_t> first(options_.keep);
    std::iota(first.begin(), first.end(), 0);
    PruningRecord record{.source_experts = config_.mixture.experts};
    for (const auto& [name, tensor] : tensors_) {
      const bool routed = spans_experts(name) || name.find(".experts.") != std::string::npos;
      if (const std::optional<int64_t> layer = layer_of(name); layer && routed) {
        record.kept.emplace(*layer, first);
      }
    }
    return record;
  }

  std::string job() const {
    const ModelOptions& model = options_.model;
    return str("prune keep=", options_.keep, " method=", name_of(options_.method),
               " seed=", options_.seed, " data=", digest_of(options_.sequences),
               " device=", model.device.device, " precision=", model.device.activations,
               " epsilon=", model.latent_norm_epsilon.value_or(0));
  }

  OnProgress progress(const std::string& stage) const {
    return [this, stage](int64_t done, int64_t total) {
      if (options_.on_progress) {
        options_.on_progress(stage, done, total);
      }
    };
  }

  LayerPassOptions pass_options(const std::string& stage, const fs::path& work,
                                const std::string& job) const {
    return {options_.model, work, job, options_.batch_tokens, progress(stage), options_.summon};
  }

  /// Why the prediction layer's experts cannot be measured, or nothing if they can.
  std::string prediction_obstacle() const {
    const Model trunk(source_.folder(), streamed({.device = {.device = "cpu", .cpu = {1}}}));
    try {
      open_prediction_layer(trunk);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  void find_statistics(const fs::path& work) {
    if (options_.statistics.empty() && options_.method == PruneMethod::random) {
      return;
    }
    const bool predicts = record_.kept.contains(config_.layers);
    obstacle_ = predicts ? prediction_obstacle() : "";
    const bool runnable = predicts && obstacle_.empty();
    const std::string model = model_fingerprint(config_.mixture, tensors_);
    statistics_ = options_.statistics.empty()
                      ? measure_experts(source_.folder(), options_.sequences, runnable,
                                        pass_options("measuring", work, model))
                      : read_statistics(options_.statistics, model, config_.mixture.experts);
    for (const auto& [layer, kept] : record_.kept) {
      require(statistics_.layers.contains(layer) || layer >= config_.layers + (runnable ? 1 : 0),
              options_.statistics.string(), " is damaged: it has no statistics of layer ", layer);
    }
  }

  void choose() {
    for (auto& [layer, kept] : record_.kept) {
      std::vector<double> scores(config_.mixture.experts);
      const auto measured = statistics_.layers.find(layer);
      if (options_.method == PruneMethod::random) {
        Random random(random_bits(options_.seed, layer));
        std::ranges::generate(scores, [&] { return static_cast<double>(random.bits()); });
      } else if (measured == statistics_.layers.end()) {
        warnings_.push_back(
            str("prediction layer ", layer, " cannot be run, so it keeps its first experts: ",
                layer == config_.layers ? obstacle_ : "only the first such layer is supported"));
      } else if (options_.method == PruneMethod::reap) {
        scores = measured->second.saliency;
      } else {
        std::ranges::copy(measured->second.tokens, scores.begin());
      }
      kept = best_experts(scores, options_.keep, config_.mixture.rule.groups);
    }
  }

  void describe(DerivedCheckpoint& out) const {
    std::set<std::string> modules;
    for (const auto& [name, tensor] : tensors_) {
      modules.insert(owner_of(name));
    }
    write_pruned_configs(source_.folder(), modules, record_, out.staging());
    out.config() = read_json(out.staging() / "config.json");
    write_pruning_record(out.staging(), record_);
    if (!statistics_.layers.empty()) {
      write_statistics(out.staging() / kStatisticsFile, statistics_);
    }
  }

  Json compare(const DerivedCheckpoint& out) const {
    const DivergenceSummary summary =
        compare_checkpoints(source_.folder(), out.staging(), options_.held_out,
                            pass_options("comparing", out.scratch() / "comparing", job()));
    return {{"tokens", summary.tokens},
            {"kl", summary.kl},
            {"top1_agreement", summary.top1_agreement},
            {"perplexity_before", std::exp(summary.reference_loss)},
            {"perplexity_after", std::exp(summary.loss)}};
  }

  Json choice_report() const {
    Json layers = Json::array();
    for (const auto& [index, kept] : record_.kept) {
      if (const auto found = statistics_.layers.find(index); found != statistics_.layers.end()) {
        const LayerStatistics& layer = found->second;
        layers.push_back({{"layer", index},
                          {"saliency_kept", share(layer.saliency, kept)},
                          {"routes_kept", share(layer.tokens, kept)},
                          {"unreached", std::ranges::count(layer.tokens, 0)}});
      }
    }
    return {{"method", name_of(options_.method)},
            {"source_experts", record_.source_experts},
            {"keep", options_.keep},
            {"calibration_tokens", statistics_.tokens},
            {"layers", layers},
            {"warnings", warnings_}};
  }

  const PruneOptions& options_;
  ModelConfig config_;
  Checkpoint source_;
  TensorMap tensors_;
  PruningRecord record_;
  ExpertStatistics statistics_;
  std::string obstacle_;  ///< to running the prediction layer
  std::vector<std::string> warnings_;
};

}  // namespace

std::string prune_checkpoint(const fs::path& source, const fs::path& out,
                             const PruneOptions& options) {
  return json_text(Pruner(source, options).run(out));
}

}  // namespace nybble
