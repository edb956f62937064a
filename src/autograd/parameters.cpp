#include "autograd/parameters.h"

#include "backend/link.h"

namespace nybble {

Tensor Parameter::part(const Tensor& tensor, size_t index) const {
  const int64_t rows = tensor.rows() / std::ssize(names);
  return tensor.row_range(static_cast<int64_t>(index) * rows, rows);
}

Tensor Parameters::add_matrices(Backend& backend, std::vector<std::string> names, Shape shape) {
  const Shape stacked{shape.rows * std::ssize(names), shape.cols};
  Parameter parameter{std::move(names),
                      arena_of(backend, offload_.adapter).persistent(dtype_, stacked)};
  if (dtype_ == DType::f32) {
    parameter.master = parameter.value;
  } else if (keep_master_) {
    parameter.master = arena_of(backend, offload_.optimizer).persistent(DType::f32, stacked);
  }
  return add(std::move(parameter));
}

Tensor Parameters::add_vector(Backend& backend, const std::string& name, int64_t size) {
  const Tensor value = backend.arena().persistent(DType::f32, {1, size});
  return add({.names = {name}, .value = value, .master = value, .is_vector = true});
}

Tensor Parameters::add(Parameter parameter) {
  for (size_t part = 0; part < parameter.names.size(); ++part) {
    places_[parameter.names[part]] = {parameters_.size(), part};
  }
  return parameters_.emplace_back(std::move(parameter)).value;
}

void Parameters::write(Backend& backend, const std::string& name,
                       const std::vector<float>& values) {
  const Place place = places_.at(name);
  const Parameter& parameter = parameters_[place.parameter];
  const Tensor value = parameter.part(parameter.value, place.part);
  require(std::ssize(values) == value.size(), name, " holds ", value.size(), " values, not ",
          values.size());
  const Tensor exact = parameter.master ? parameter.part(parameter.master, place.part)
                                        : backend.empty(DType::f32, value.shape());
  backend.write(values.data(), exact);
  if (value.dtype() != DType::f32) {
    backend.convert(exact, value);
  }
  mark_changed();
}

std::vector<float> Parameters::read(Backend& backend, const std::string& name) const {
  const Place place = places_.at(name);
  const Parameter& parameter = parameters_[place.parameter];
  if (parameter.master) {
    return backend.download<float>(parameter.part(parameter.master, place.part));
  }
  const Tensor value = parameter.part(parameter.value, place.part);
  const Tensor widened = backend.empty(DType::f32, value.shape());
  backend.convert(value, widened);
  return backend.download<float>(widened);
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Parameter& parameter : parameters_) {
    total += parameter.value.size();
  }
  return total;
}

ParameterGradients::ParameterGradients(Backend& backend, std::span<const Parameter> parameters,
                                       bool on_host)
    : on_host_(on_host) {
  const Arena& arena = arena_of(backend, on_host);
  for (const Parameter& parameter : parameters) {
    sums_[parameter.value.data()] = arena.persistent(DType::f32, parameter.value.shape());
  }
}

Tensor ParameterGradients::find(const Tensor& value) const {
  const auto found = sums_.find(value.data());
  return found == sums_.end() ? Tensor() : found->second;
}

void ParameterGradients::zero(Backend& backend) const {
  for (const auto& [value, sum] : sums_) {
    backend.zero(sum);
  }
}

const Arena& arena_of(Backend& backend, bool on_host) {
  return on_host ? backend.link().host_arena() : backend.arena();
}

}  // namespace nybble
