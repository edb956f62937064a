#include "compress/tensor_names.h"

#include <charconv>
#include <string_view>

namespace nybble {

std::string owner_of(const std::string& tensor) {
  return tensor.substr(0, tensor.rfind('.'));
}

std::optional<std::string> module_of_weight(const TensorHeader& tensor) {
  const bool weight = tensor.name.ends_with(".weight") || tensor.name.ends_with(".weight_packed");
  if (!weight || tensor.shape.size() != 2) {
    return std::nullopt;
  }
  return owner_of(tensor.name);
}

bool in_prediction_layer(const std::string& name, int64_t layers) {
  return layer_number(name).value_or(-1) >= layers;
}

std::optional<int64_t> layer_number(const std::string& name) {
  constexpr std::string_view kLayers = "model.layers.";
  int64_t number = 0;
  if (!name.starts_with(kLayers) ||
      std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), number).ec !=
          std::errc()) {
    return std::nullopt;
  }
  return number;
}

}  // namespace nybble
