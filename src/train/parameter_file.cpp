#include "train/parameter_file.h"

#include <optional>

#include "comm/joint_work.h"

namespace nybble {
namespace {

constexpr const char* kFormatKey = "nybble_parameters";
constexpr const char* kVersion = "1";

std::vector<StoredPart> masters_of(const Parameters& parameters) {
  std::vector<StoredPart> parts;
  for (const Parameter& parameter : parameters.all()) {
    const Tensor& exact = parameter.master ? parameter.master : parameter.value;
    for (size_t index = 0; index < parameter.whole_names.size(); ++index) {
      parts.push_back({parameter.whole_names[index], &parameter, index, exact});
    }
  }
  return parts;
}

void check_parts(const SafetensorsFile& stored, std::span<const StoredPart> parts,
                 const std::string& source) {
  for (const StoredPart& part : parts) {
    const std::string expected = part.header().description();
    const std::string found = stored.at(part.name).description();
    require(found == expected, source, ": ", part.name, " is ", found, ", not ", expected);
  }
  require(stored.tensors().size() == parts.size(), source, " holds ", stored.tensors().size(),
          " tensors, and the parameters being trained have ", parts.size());
}

}  // namespace

TensorHeader StoredPart::header() const {
  const Shape shape = parameter->whole_shape();
  return {name, "F32", {shape.rows, shape.cols}};
}

void save_parts(Backend& backend, const Communicator& ranks, std::span<const StoredPart> parts,
                const std::filesystem::path& file, const Metadata& metadata) {
  const auto gather = [&](size_t number) {
    const StoredPart& part = parts[number];
    return part.parameter->gather(backend, part.tensor, part.index);
  };
  write_gathered(ranks, parts.size(), gather, [&](const ValuesAt& values) {
    std::vector<TensorHeader> headers;
    headers.reserve(parts.size());
    for (const StoredPart& part : parts) {
      headers.push_back(part.header());
    }
    SafetensorsWriter writer(file, headers, metadata);
    for (size_t number = 0; number < parts.size(); ++number) {
      writer.append(values(number).data(), headers[number].bytes());
    }
    writer.commit();
  });
}

void load_parts(Backend& backend, const Communicator& ranks, std::span<const StoredPart> parts,
                const std::filesystem::path& file, const std::function<void(Metadata)>& check) {
  std::optional<SafetensorsFile> stored;
  JointWork work(ranks);
  work.attempt([&] {
    check(stored.emplace(file).metadata());
    check_parts(*stored, parts, file.string());
  });
  work.finish();
  for (const StoredPart& part : parts) {
    const StoredTensor& whole = stored->at(part.name);
    part.parameter->scatter(backend, whole.data, part.tensor, part.index);
    whole.release();
  }
}

void save_parameters(Backend& backend, const Parameters& parameters,
                     const std::filesystem::path& file) {
  save_parts(backend, parameters.ranks(), masters_of(parameters), file, {{kFormatKey, kVersion}});
}

void load_parameters(Backend& backend, Parameters& parameters, const std::filesystem::path& file) {
  load_parts(backend, parameters.ranks(), masters_of(parameters), file, [&](Metadata metadata) {
    require(metadata[kFormatKey] == kVersion, file.string(),
            " is not a file of trained parameters, of version ", kVersion);
  });
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.master && parameter.value.dtype() != DType::f32) {
      backend.convert(parameter.master, parameter.value);
    }
  }
  parameters.mark_changed();
}

}  // namespace nybble
