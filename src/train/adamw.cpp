#include "train/adamw.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "format/safetensors.h"

namespace nybble {
namespace {

constexpr const char* kFormatKey = "nybble_optimizer";
constexpr const char* kFormat = "adamw-1";
constexpr const char* kStepsKey = "steps";

TensorHeader header_of(const std::string& name, const Tensor& tensor) {
  return {name, "F32", {tensor.rows(), tensor.cols()}};
}

int64_t stored_steps(const SafetensorsFile& state, const std::string& source) {
  Metadata metadata = state.metadata();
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
  const std::vector<float> squares = backend_->download<float>(sums);
  return {squares, std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0))};
}

std::vector<std::pair<std::string, Tensor>> AdamW::named_moments() const {
  std::vector<std::pair<std::string, Tensor>> named;
  for (size_t index = 0; index < moments_.size(); ++index) {
    const Parameter& parameter = parameters_->all()[index];
    for (size_t part = 0; part < parameter.names.size(); ++part) {
      const std::string& name = parameter.names[part];
      named.emplace_back(name + ".mean", parameter.part(moments_[index].mean, part));
      named.emplace_back(name + ".variance", parameter.part(moments_[index].variance, part));
    }
  }
  return named;
}

std::vector<float> AdamW::read_moment(const Tensor& moment) const {
  const Tensor wide = backend_->empty(DType::f32, moment.shape());
  backend_->convert(moment, wide);
  return backend_->download<float>(wide);
}

void AdamW::write_moment(const void* values, const Tensor& moment) const {
  const Tensor wide = backend_->empty(DType::f32, moment.shape());
  backend_->write(values, wide);
  backend_->convert(wide, moment);
}

void AdamW::save(const std::filesystem::path& file) const {
  const auto moments = named_moments();
  std::vector<TensorHeader> headers;
  headers.reserve(moments.size());
  for (const auto& [name, tensor] : moments) {
    headers.push_back(header_of(name, tensor));
  }
  SafetensorsWriter writer(file, headers, {{kFormatKey, kFormat}, {kStepsKey, str(steps_)}});
  for (const auto& [name, tensor] : moments) {
    writer.append(read_moment(tensor).data(), header_of(name, tensor).bytes());
  }
  writer.commit();
}

void AdamW::load(const std::filesystem::path& file) {
  const SafetensorsFile state(file);
  const int64_t steps = stored_steps(state, file.string());
  const auto moments = named_moments();
  for (const auto& [name, tensor] : moments) {
    const std::string expected = header_of(name, tensor).description();
    const std::string found = state.at(name).description();
    require(found == expected, file.string(), ": ", name, " is ", found, ", not ", expected);
  }
  require(state.tensors().size() == moments.size(), file.string(), " holds ",
          state.tensors().size(), " moments, and the parameters being trained have ",
          moments.size());
  for (const auto& [name, tensor] : moments) {
    write_moment(state.at(name).data, tensor);
  }
  steps_ = steps;
}

}  // namespace nybble
