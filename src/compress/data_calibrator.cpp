#include "compress/data_calibrator.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "compress/block_statistics.h"
#include "compress/pass_team.h"
#include "compress/saved_rounding.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// Of the method and of its files, so that no run resumes from another version's.
constexpr int kVersion = 1;

int64_t nvfp4_bytes(std::span<const FusedSet> sets) {
  int64_t weights = 0;
  for (const FusedSet& set : sets) {
    for (const UsedTensor* layer : set) {
      weights += layer->spec->shape.size();
    }
  }
  return weights / 2 + weights / kNvfp4Block;
}

Json describe_input(const std::string& module, const InputStatistics& input) {
  require(std::isfinite(input.largest()), "the inputs of ", module,
          " are not finite on the calibration data: a weight before it is damaged");
  return {{"module", module},
          {"largest", input.largest()},
          {"limit", input.limit()},
          {"span", input.span()},
          {"fewest_tokens", std::ranges::min(input.tokens())},
          {"unreached", std::ranges::count(input.tokens(), 0)}};
}

/// A block's results go to two files before the pass moves on: its rounded weights, and a summary
/// of its inputs. So a resumed run repeats no layer, even one whose shard was not finished.
class DataCalibrator : public Calibrator {
 public:
  DataCalibrator(std::vector<std::vector<Token>> sequences, CalibrationOptions options)
      : sequences_(std::move(sequences)),
        options_(std::move(options)),
        rounder_(options_.model.device.cpu.instruction_set) {
    require(options_.span > 0 && options_.span % kNvfp4Block == 0,
            "the span must be a positive multiple of 16, not ", options_.span);
  }

  std::string identity() const override {
    return str("calibration ", kVersion, " tokens ", digest_of(sequences_), " span ", options_.span,
               " batch ", options_.batch_tokens, " ", options_.model.device.activations,
               " epsilon ", options_.model.latent_norm_epsilon.value_or(0));
  }

  void start(const QuantizePlan& plan) override {
    plan_ = &plan;
    make_folder(plan.scratch);
    const auto report = [this](int64_t done, int64_t total) {
      progress_ = {done, total};
      report_progress();
    };
    team_ = std::make_unique<PassTeam>(plan.source.folder(), sequences_,
                                       LayerPassOptions{.model = options_.model,
                                                        .work = plan.scratch,
                                                        .job = identity(),
                                                        .batch_tokens = options_.batch_tokens,
                                                        .on_progress = report,
                                                        .summon = options_.summon});
  }

  int64_t scratch_bytes() const override {
    int64_t total = 0;
    int64_t largest = 0;
    for (size_t block = 0; block < plan_->sets.size(); ++block) {
      const int64_t bytes = nvfp4_bytes(sets_to_round(block));
      total += bytes;
      largest = std::max(largest, bytes);
    }
    int64_t bytes = team_->pass().disk_bytes() * team_->ranks().size() +
                    std::min(total, plan_->shard_bytes + 3 * largest);
    for (const auto& entry : fs::recursive_directory_iterator(plan_->scratch)) {
      bytes -= entry.is_regular_file() ? static_cast<int64_t>(entry.file_size()) : 0;
    }
    return std::max<int64_t>(bytes, 0);
  }

  void enter(size_t block) override {
    rounding_.reset();
    discard_written(block);
    if (!is_present(summary_file(block)) || !is_present(rounding_file(block))) {
      calibrate(block);
    }
    rounding_ = std::make_unique<SafetensorsFile>(rounding_file(block));
    summary_ = read_json(summary_file(block));
  }

  RoundedSet round(const FusedSet& set, std::span<const HostMatrix> weights,
                   ThreadPool& threads) override {
    std::optional<RoundedSet> saved = read_rounding(*rounding_, set);
    return saved ? std::move(*saved) : round_together(weights, plan_->scales, threads);
  }

  std::optional<float> largest_input(const FusedSet& set) override {
    return summary_.at(observed_layer(set)).at("limit").get<float>();
  }

  void describe(Json& report) const override {
    team_->dismiss();
    Json& inputs = report["inputs"] = Json::array();
    for (size_t block = 0; block < plan_->sets.size(); ++block) {
      if (!plan_->sets[block].empty()) {
        for (const Json& input : read_json(summary_file(block))) {
          inputs.push_back(input);
        }
      }
    }
  }

 private:
  fs::path summary_file(size_t block) const { return plan_->scratch / str("inputs-", block); }
  fs::path rounding_file(size_t block) const { return plan_->scratch / str("rounded-", block); }

  void report_progress() const {
    if (options_.on_progress && progress_.second > 0) {
      options_.on_progress(progress_.first, progress_.second);
    }
  }

  /// ModelOpt's scales take nothing from data, and NVFP4 layers are kept.
  std::vector<FusedSet> sets_to_round(size_t block) const {
    const auto is_nvfp4 = [](const UsedTensor* layer) {
      return layer->stored.encoding == Encoding::nvfp4;
    };
    std::vector<FusedSet> sets;
    for (const FusedSet& set : plan_->sets[block]) {
      if (plan_->scales == Scales::search && std::ranges::none_of(set, is_nvfp4)) {
        sets.push_back(set);
      }
    }
    return sets;
  }

  /// Deletes the rounding of the blocks that lie wholly in finished shards.
  void discard_written(size_t current) const {
    int64_t since = 0;
    for (size_t block = current; block-- > 0;) {
      if (since > plan_->shard_bytes) {
        fs::remove(rounding_file(block));
      }
      since += nvfp4_bytes(plan_->sets[block]);
    }
  }

  void calibrate(size_t block) {
    LayerPass& pass = team_->pass();
    pass.advance_to(block);
    const std::vector<FusedSet> rounded = sets_to_round(block);
    const Json inputs = BlockStatistics::plan(plan_->sets[block], rounded, options_.span);
    BlockStatistics statistics(pass.model().backend(), inputs);
    team_->order({{"task", "inputs"}, {"inputs", inputs}});
    statistics.measure(pass, team_->ranks());

    const BlockSpec& spec = plan_->table.blocks[block];
    Json summary = Json::object();
    for (const TensorSpec& tensor : spec.tensors) {
      if (const auto input = statistics.inputs().find(tensor.name);
          input != statistics.inputs().end()) {
        summary[tensor.name] = describe_input(spec.prefix + tensor.name, input->second);
      }
    }
    ThreadPool threads(options_.model.device.cpu.threads);
    save_rounding(rounding_file(block), rounded, [&](const FusedSet& set) {
      report_progress();
      InputStatistics& input = statistics.inputs().at(observed_layer(set));
      return round_set(set, input.factors(expert_of(spec, *set.front()), rounder_, threads),
                       threads);
    });
    write_text(summary_file(block), json_text(summary));
    if (!pass.finished()) {
      pass.commit();
    }
  }

  static int64_t expert_of(const BlockSpec& block, const UsedTensor& layer) {
    const size_t star = layer.spec->name.find('*');
    return star == std::string::npos ? 0
                                     : std::stoll(layer.name.substr(block.prefix.size() + star));
  }

  RoundedSet round_set(const FusedSet& set, std::span<const SpanFactor> spans,
                       ThreadPool& threads) const {
    std::vector<HostMatrix> weights;
    float largest = 0;
    for (const UsedTensor* layer : set) {
      weights.push_back(plan_->source.matrix(layer->name, layer->spec->shape, &threads));
      const float own = largest_magnitude(weights.back(), threads);
      require(std::isfinite(own), layer->stored.weight->file->path().string(), ": ",
              layer->stored.weight->name, " holds a NaN or an infinity");
      largest = std::max(largest, own);
    }
    RoundedSet rounded = {global_scale_for(largest, Scales::search)};
    for (size_t index = 0; index < set.size(); ++index) {
      rounded.matrices.push_back(
          rounder_.round(weights[index], rounded.global_scale, spans, threads));
      std::ranges::for_each(set[index]->stored.tensors(), &StoredTensor::release);
    }
    return rounded;
  }

  std::vector<std::vector<Token>> sequences_;
  CalibrationOptions options_;
  FeedbackRounder rounder_;
  const QuantizePlan* plan_ = nullptr;
  std::unique_ptr<PassTeam> team_;
  std::pair<int64_t, int64_t> progress_;
  std::unique_ptr<SafetensorsFile> rounding_;  ///< these two are the entered block's
  Json summary_;
};

}  // namespace

std::unique_ptr<Calibrator> calibrate_on(std::vector<std::vector<Token>> sequences,
                                         CalibrationOptions options) {
  return std::make_unique<DataCalibrator>(std::move(sequences), std::move(options));
}

}  // namespace nybble
