#include "autograd/parameters.h"

#include "backend/link.h"

namespace nybble {
namespace {

void write_floats(Backend& backend, const void* values, const Tensor& tensor) {
  if (tensor.dtype() == DType::f32) {
    backend.write(values, tensor);
    return;
  }
  const Tensor exact = backend.empty(DType::f32, tensor.shape());
  backend.write(values, exact);
  backend.convert(exact, tensor);
}

}  // namespace

Tensor Parameter::part(const Tensor& tensor, size_t index) const {
  const int64_t rows = tensor.rows() / std::ssize(names);
  return tensor.row_range(static_cast<int64_t>(index) * rows, rows);
}

Shape Parameter::whole_shape() const {
  return placement ? placement->shape() : part(value, 0).shape();
}

bool Parameter::holds(size_t index) const {
  return !placement || placement->own().matrices.holds(static_cast<int64_t>(index));
}

std::vector<float> Parameter::gather(Backend& backend, const Tensor& tensor, size_t index) const {
  if (!placement) {
    return read_floats(backend, part(tensor, index));
  }
  std::vector<float> own;
  if (holds(index)) {
    own = read_floats(backend, part(tensor, index - placement->own().matrices.begin));
  }
  return placement->gather(static_cast<int64_t>(index), std::move(own));
}

void Parameter::scatter(Backend& backend, const void* whole, const Tensor& tensor,
                        size_t index) const {
  if (!placement) {
    write_floats(backend, whole, part(tensor, index));
  } else if (holds(index)) {
    write_floats(backend, placement->cut(whole).data(),
                 part(tensor, index - placement->own().matrices.begin));
  }
}

std::vector<float> read_floats(Backend& backend, const Tensor& tensor) {
  if (tensor.dtype() == DType::f32) {
    return backend.download<float>(tensor);
  }
  const Tensor widened = backend.empty(DType::f32, tensor.shape());
  backend.convert(tensor, widened);
  return backend.download<float>(widened);
}

Tensor Parameters::add_matrices(Backend& backend, std::vector<std::string> names, Shape shape,
                                std::shared_ptr<const Placement> placement) {
  Parameter parameter{.names = names, .placement = std::move(placement)};
  if (parameter.placement) {
    const Interval held = parameter.placement->own().matrices;
    parameter.names.assign(names.begin() + held.begin, names.begin() + held.end());
    shape = parameter.placement->own().shape();
  }
  parameter.whole_names = std::move(names);
  const Shape stacked{shape.rows * std::ssize(parameter.names), shape.cols};
  parameter.value = arena_of(backend, offload_.adapter).persistent(dtype_, stacked);
  if (dtype_ == DType::f32) {
    parameter.master = parameter.value;
  } else if (keep_master_) {
    parameter.master = arena_of(backend, offload_.optimizer).persistent(DType::f32, stacked);
  }
  return add(std::move(parameter));
}

Tensor Parameters::add_vector(Backend& backend, const std::string& name, int64_t size,
                              std::shared_ptr<const Placement> placement) {
  const Shape shape = placement ? placement->own().shape() : Shape{1, size};
  const Tensor value = backend.arena().persistent(DType::f32, shape);
  return add({.names = {name},
              .value = value,
              .master = value,
              .is_vector = true,
              .placement = std::move(placement),
              .whole_names = {name}});
}

Tensor Parameters::add(Parameter parameter) {
  for (size_t part = 0; part < parameter.whole_names.size(); ++part) {
    places_[parameter.whole_names[part]] = {parameters_.size(), part};
  }
  return parameters_.emplace_back(std::move(parameter)).value;
}

void Parameters::write(Backend& backend, const std::string& name,
                       const std::vector<float>& values) {
  const Place place = places_.at(name);
  const Parameter& parameter = parameters_[place.parameter];
  const int64_t size = parameter.whole_shape().size();
  require(std::ssize(values) == size, name, " holds ", size, " values, not ", values.size());
  parameter.scatter(backend, values.data(), parameter.value, place.part);
  if (parameter.master && parameter.value.dtype() != DType::f32) {
    parameter.scatter(backend, values.data(), parameter.master, place.part);
  }
  mark_changed();
}

std::vector<float> Parameters::read(Backend& backend, const std::string& name) const {
  const Place place = places_.at(name);
  const Parameter& parameter = parameters_[place.parameter];
  return parameter.gather(backend, parameter.master ? parameter.master : parameter.value,
                          place.part);
}

bool Parameters::holds(const std::string& name) const {
  const Place place = places_.at(name);
  return parameters_[place.parameter].holds(place.part);
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Parameter& parameter : parameters_) {
    total += parameter.value.size();
  }
  return total;
}

int64_t Parameters::whole_count() const {
  int64_t total = 0;
  for (const Parameter& parameter : parameters_) {
    total += parameter.whole_shape().size() * std::ssize(parameter.whole_names);
  }
  return total;
}

Communicator Parameters::ranks() const {
  const bool placed = !parameters_.empty() && parameters_.front().placement;
  return placed ? parameters_.front().placement->ranks() : Communicator();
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

void ParameterGradients::add_copies(Backend& backend, std::span<const Parameter> parameters) const {
  for (const Parameter& parameter : parameters) {
    const Communicator copies =
        parameter.placement ? parameter.placement->copies() : Communicator();
    if (copies.size() == 1) {
      continue;
    }
    const Tensor sum = find(parameter.value);
    Tensor part = sum;
    if (on_host_) {
      part = backend.empty_like(sum);
      backend.convert(sum, part);
    }
    backend.convert(copies.sum(part), sum);
  }
}

const Arena& arena_of(Backend& backend, bool on_host) {
  return on_host ? backend.link().host_arena() : backend.arena();
}

}  // namespace nybble
