#include "train/adamw.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "train/parameter_file.h"

namespace nybble {
namespace {

constexpr const char* kFormatKey = "nybble_optimizer";
constexpr const char* kFormat = "adamw-1";
constexpr const char* kStepsKey = "steps";

int64_t stored_steps(Metadata metadata, const std::string& source) {
  require(metadata[kFormatKey] == kFormat, source, " is not optimizer state in the format ",
          kFormat);
  const std::string& text = metadata[kStepsKey];
  int64_t steps = -1;
  std::from_chars(text.data(), text.data() + text.size(), steps);
  require(steps >= 0, source, " has no valid step count");
  return steps;
}

}  // namespace

AdamW::AdamW(Backend& backend, Parameters& parameters, const AdamWOptions& options)
    : backend_(&backend), parameters_(&parameters), options_(options) {
  require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
          "Adam's betas must be at least 0 and below 1, not ", options.beta1, " and ",
          options.beta2);
  require(options.epsilon > 0, "Adam's epsilon must be positive, not ", options.epsilon);
  require(options.weight_decay >= 0, "the weight decay cannot be ", options.weight_decay);
  require(options.max_gradient_norm >= 0, "the gradient's largest norm cannot be ",
          options.max_gradient_norm);
  for (const Parameter& parameter : parameters.all()) {
    moments_.push_back(
        {zero_moment(parameter.value.shape()), zero_moment(parameter.value.shape())});
  }
}

Tensor AdamW::zero_moment(Shape shape) const {
  const bool on_host = options_.moments == MomentStorage::host || parameters_->offload().optimizer;
  const DType dtype = options_.moments == MomentStorage::bf16 ? DType::bf16 : DType::f32;
  Tensor moment = arena_of(*backend_, on_host).persistent(dtype, shape);
  backend_->zero(moment);
  return moment;
}

double AdamW::step(const ParameterGradients& gradients, float learning_rate) {
  const double norm = measure(gradients).total;
  step(gradients, learning_rate, norm);
  return norm;
}

void AdamW::step(const ParameterGradients& gradients, float learning_rate, double norm) {
  require(std::isfinite(learning_rate) && learning_rate >= 0, "the learning rate cannot be ",
          learning_rate);
  require(std::isfinite(norm), "the gradient of step ", steps_ + 1,
          " is not finite, so the step was not taken");
  ++steps_;

  const double limit = options_.max_gradient_norm;
  const auto correction = [&](double beta) {
    return static_cast<float>(1 - std::pow(beta, static_cast<double>(steps_)));
  };
  AdamUpdate update{
      .gradient_scale = limit > 0 && norm > limit ? static_cast<float>(limit / norm) : 1,
      .learning_rate = learning_rate,
      .beta1 = options_.beta1,
      .beta2 = options_.beta2,
      .epsilon = options_.epsilon,
      .mean_correction = correction(options_.beta1),
      .variance_correction = correction(options_.beta2)};
  for (size_t index = 0; index < moments_.size(); ++index) {
    const Parameter& parameter = parameters_->all()[index];
    update.master = parameter.master;
    update.gradient = gradients.find(parameter.value);
    update.mean = moments_[index].mean;
    update.variance = moments_[index].variance;
    update.rounded = parameter.value.dtype() == DType::f32 ? Tensor() : parameter.value;
    update.weight_decay = parameter.is_vector ? 0 : options_.weight_decay;
    update.rounding_seed = random_bits(steps_, index);
    backend_->adamw(update);
  }
  parameters_->mark_changed();
}

AdamW::Norms AdamW::measure(const ParameterGradients& gradients) const {
  const Tensor sums = backend_->empty(DType::f32, {std::ssize(moments_), 1});
  for (int64_t index = 0; index < sums.rows(); ++index) {
    backend_->sum_squares(gradients.find(parameters_->all()[index].value),
                          sums.row_range(index, 1));
  }
  const std::vector<float> by_rank =
      parameters_->ranks().all_gather_values(backend_->download<float>(sums));
  std::vector<float> squares(moments_.size());
  for (size_t entry = 0; entry < by_rank.size(); ++entry) {
    const auto rank = static_cast<int>(entry / squares.size());
    const auto& placement = parameters_->all()[entry % squares.size()].placement;
    if (!placement || placement->first_holder(rank) == rank) {
      squares[entry % squares.size()] += by_rank[entry];
    }
  }
  return {squares, std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0))};
}

std::vector<StoredPart> AdamW::stored_moments() const {
  std::vector<StoredPart> parts;
  for (size_t number = 0; number < moments_.size(); ++number) {
    const Parameter& parameter = parameters_->all()[number];
    for (size_t index = 0; index < parameter.whole_names.size(); ++index) {
      const std::string& name = parameter.whole_names[index];
      parts.push_back({name + ".mean", &parameter, index, moments_[number].mean});
      parts.push_back({name + ".variance", &parameter, index, moments_[number].variance});
    }
  }
  return parts;
}

void AdamW::save(const std::filesystem::path& file) const {
  save_parts(*backend_, parameters_->ranks(), stored_moments(), file,
             {{kFormatKey, kFormat}, {kStepsKey, str(steps_)}});
}

void AdamW::load(const std::filesystem::path& file) {
  int64_t steps = 0;
  load_parts(*backend_, parameters_->ranks(), stored_moments(), file,
             [&](Metadata metadata) { steps = stored_steps(std::move(metadata), file.string()); });
  steps_ = steps;
}

}  // namespace nybble
