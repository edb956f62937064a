#include "train/parameter_file.h"

#include "format/safetensors.h"

namespace nybble {
namespace {

constexpr const char* kFormatKey = "nybble_parameters";
constexpr const char* kVersion = "1";

std::vector<TensorHeader> headers_of(const Parameters& parameters) {
  std::vector<TensorHeader> headers;
  for (const Parameter& parameter : parameters.all()) {
    const Shape shape = parameter.part(parameter.value, 0).shape();
    for (const std::string& name : parameter.names) {
      headers.push_back({name, "F32", {shape.rows, shape.cols}});
    }
  }
  return headers;
}

}  // namespace

void save_parameters(Backend& backend, const Parameters& parameters,
                     const std::filesystem::path& file) {
  const std::vector<TensorHeader> headers = headers_of(parameters);
  SafetensorsWriter writer(file, headers, {{kFormatKey, kVersion}});
  for (const TensorHeader& header : headers) {
    writer.append(parameters.read(backend, header.name).data(), header.bytes());
  }
  writer.commit();
}

void load_parameters(Backend& backend, Parameters& parameters, const std::filesystem::path& file) {
  const SafetensorsFile saved(file);
  Metadata metadata = saved.metadata();
  require(metadata[kFormatKey] == kVersion, file.string(),
          " is not a file of trained parameters, of version ", kVersion);
  const std::vector<TensorHeader> headers = headers_of(parameters);
  for (const TensorHeader& header : headers) {
    const std::string found = saved.at(header.name).description();
    require(found == header.description(), file.string(), ": ", header.name, " is ", found,
            ", not ", header.description());
  }
  require(saved.tensors().size() == headers.size(), file.string(), " holds ",
          saved.tensors().size(), " tensors, and ", headers.size(), " are being trained");
  for (const TensorHeader& header : headers) {
    parameters.write(backend, header.name, saved.at(header.name).floats());
  }
}

}  // namespace nybble
