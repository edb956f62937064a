#include "format/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "core/error.h"
#include "format/fp8.h"
#include "format/granite_names.h"
#include "format/limits.h"
#include "format/region.h"
#include "format/shards.h"

namespace nybble {
namespace {

constexpr const char* kReadable = "nybble reads BF16, F16, F32, FP8 (E4M3) and NVFP4";

template <typename... Parts>
[[noreturn]] void refuse(const StoredTensor& tensor, const Parts&... reason) {
  fail(tensor.file->path().string(), ": ", tensor.name, " is ", tensor.description(), reason...);
}

void expect(const StoredTensor& tensor, const std::string& dtype,
            const std::vector<int64_t>& shape) {
  if (tensor.dtype != dtype || tensor.shape != shape) {
    const TensorHeader expected = {.dtype = dtype, .shape = shape};
    refuse(tensor, ", but config.json implies ", expected.description());
  }
}

void require_room(const TensorMap& tensors, int64_t more, const StoredTensor& source) {
  if (more > kMostTensors - std::ssize(tensors)) {
    refuse(source, ", and takes the model past the limit of ", kMostTensors, " tensors");
  }
}

void check_nvfp4(const StoredMatrix& stored, Shape expected) {
  if (expected.cols % kNvfp4Block != 0) {
    refuse(*stored.weight, ", but rows of ", expected.cols, " cannot be NVFP4");
  }
  expect(*stored.weight, "U8", {expected.rows, expected.cols / 2});
  expect(*stored.block_scales, "F8_E4M3", {expected.rows, expected.cols / kNvfp4Block});
  if (stored.global_scale->size() != 1 || !stored.global_scale->float_encoding()) {
    refuse(*stored.global_scale, ", not one float");
  }
}

}  // namespace

std::vector<const StoredTensor*> StoredMatrix::tensors() const {
  if (packing == Packing::plain) {
    return {weight};
  }
  if (packing == Packing::fp8) {
    return {weight, block_scales};
  }
  return {weight, block_scales, global_scale};
}

Checkpoint::Checkpoint(const std::filesystem::path& folder, Encoding fp8_as)
    : folder_(folder), fp8_as_(fp8_as) {
  const ShardList shards = list_shards(folder);
  std::unordered_set<std::string> stacks;
  for (const std::string& name : shards.files) {
    for (std::string& stack : add_file(name)) {
      stacks.insert(std::move(stack));
    }
  }
  for (const auto& [tensor, file] : shards.promised) {
    if (!tensors_.contains(loaded_name(tensor)) && !stacks.contains(tensor)) {
      fail((folder / file).string(), " lacks ", tensor, ", which the index places there");
    }
  }
  const bool has_fp8 = std::ranges::any_of(tensors_, [](const auto& entry) {
    return entry.second.dtype == "F8_E4M3" && entry.first.ends_with(".weight");
  });
  if (has_fp8) {
    fp8_block_ = configured_fp8_block(folder);
  }
}

void Checkpoint::include(const std::string& file) {
  add_file(file);
  fp8_block_ = configured_fp8_block(folder_);
}

std::vector<std::string> Checkpoint::add_file(const std::string& name) {
  const SafetensorsFile file(folder_ / name);
  files_.push_back(name);
  std::vector<std::string> stacks;
  for (auto [key, tensor] : file.tensors()) {
    tensor.name = loaded_name(key);
    const bool stacked = tensor.shape.size() == 3 && tensor.size() > 0 && tensor.float_encoding();
    if (stacked && tensor.name.ends_with(".experts.gate_up_proj") && tensor.shape[1] % 2 == 0) {
      add_experts(tensor, {"gate_proj", "up_proj"});
      stacks.push_back(key);
    } else if (stacked && tensor.name.ends_with(".experts.down_proj")) {
      add_experts(tensor, {"down_proj"});
      stacks.push_back(key);
    } else {
      add(tensor);
    }
  }
  return stacks;
}

void Checkpoint::add(const StoredTensor& tensor) {
  require_room(tensors_, 1, tensor);
  const auto [place, added] = tensors_.emplace(tensor.name, tensor);
  if (!added) {
    fail(tensor.name, " is stored twice: in ", place->second.file->path().string(), " and in ",
         tensor.file->path().string());
  }
}

void Checkpoint::add_experts(const StoredTensor& stack,
                             const std::vector<std::string>& projections) {
  require_room(tensors_, stack.shape[0] * std::ssize(projections), stack);
  const std::string prefix = stack.name.substr(0, stack.name.rfind('.') + 1);
  StoredTensor slice = stack;
  slice.shape = {stack.shape[1] / std::ssize(projections), stack.shape[2]};
  for (int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    for (const std::string& projection : projections) {
      slice.name = str(prefix, expert, ".", projection, ".weight");
      add(slice);
      slice.data += slice.bytes();
    }
  }
}

const std::filesystem::path& Checkpoint::folder() const {
  return folder_;
}

const StoredTensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const StoredTensor& Checkpoint::at(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) {
    fail(folder_.string(), ": the tensor ", name, " is missing");
  }
  return *tensor;
}

StoredMatrix Checkpoint::locate_matrix(const std::string& module, Shape expected) const {
  if (const StoredTensor* integers = find(module + ".qweight")) {
    refuse(*integers, ": GPTQ and AWQ checkpoints are not supported; ", kReadable);
  }
  const StoredTensor* packed = find(module + ".weight_packed");
  if (packed != nullptr && find(module + ".weight") != nullptr) {
    refuse(*packed, ", and ", module, ".weight is there too: a layer has one weight");
  }
  const StoredTensor& weight = packed != nullptr ? *packed : at(module + ".weight");
  if (const auto encoding = weight.float_encoding(); encoding && packed == nullptr) {
    expect(weight, weight.dtype, {expected.rows, expected.cols});
    return {.encoding = *encoding, .weight = &weight};
  }
  const StoredTensor* scales = find(module + ".weight_scale");
  const bool scaled_twice = find(module + ".weight_scale_2") != nullptr ||
                            find(module + ".weight_global_scale") != nullptr;
  if (scales != nullptr && scales->dtype == "U8" && !scaled_twice) {
    refuse(*scales, ": MXFP4 and MXFP8 checkpoints are not supported; ", kReadable);
  }
  if (weight.dtype == "U8" && weight.shape == std::vector{expected.rows / 2, expected.cols}) {
    refuse(weight, ": INT4 checkpoints are not supported; ", kReadable);
  }
  if (weight.dtype == "F8_E4M3" && packed == nullptr) {
    return locate_fp8(module, expected);
  }
  if (weight.dtype != "U8") {
    refuse(weight, ", an encoding that is not supported: ", kReadable);
  }
  const StoredMatrix stored = {
      .packing = packed != nullptr ? Packing::compressed_tensors : Packing::modelopt,
      .encoding = Encoding::nvfp4,
      .weight = &weight,
      .block_scales = &at(module + ".weight_scale"),
      .global_scale =
          &at(module + (packed != nullptr ? ".weight_global_scale" : ".weight_scale_2"))};
  check_nvfp4(stored, expected);
  return stored;
}

StoredMatrix Checkpoint::locate_fp8(const std::string& module, Shape expected) const {
  const StoredTensor& weight = at(module + ".weight");
  expect(weight, weight.dtype, {expected.rows, expected.cols});
  const StoredTensor* scales = find(module + ".weight_scale");
  if (scales == nullptr) {
    scales = &at(module + ".weight_scale_inv");  // despite its name, it too multiplies
  }
  return {.packing = Packing::fp8,
          .encoding = fp8_as_,
          .weight = &weight,
          .block_scales = scales,
          .fp8_block = fp8_block_of(weight, *scales, fp8_block_)};
}

const StoredTensor& Checkpoint::locate_vector(const std::string& name,
                                              int64_t expected_size) const {
  const StoredTensor& tensor = at(name);
  if (!tensor.float_encoding()) {
    refuse(tensor, ", not BF16, F16 or F32");
  }
  expect(tensor, tensor.dtype, {expected_size});
  // In a router's or an indexer's vector, a NaN would only change choices, and never show.
  if (std::ranges::any_of(tensor.floats(), [](float value) { return std::isnan(value); })) {
    refuse(tensor, " and holds a NaN");
  }
  tensor.release();
  return tensor;
}

HostMatrix Checkpoint::matrix(const std::string& module, Shape expected,
                              ThreadPool* threads) const {
  return read_region(locate_matrix(module, expected), {.shape = expected}, threads);
}

const StoredTensor* Checkpoint::input_scale_tensor(const std::string& module) const {
  const StoredTensor* tensor = find(module + ".input_scale");
  return tensor != nullptr ? tensor : find(module + ".input_global_scale");
}

std::optional<float> Checkpoint::input_scale(const std::string& module) const {
  const StoredTensor* tensor = input_scale_tensor(module);
  const StoredTensor* weight = find(module + ".weight");
  if (tensor == nullptr || (weight != nullptr && weight->dtype == "F8_E4M3")) {
    return std::nullopt;  // an FP8 layer's is for FP8 activations
  }
  if (tensor->size() != 1 || !tensor->float_encoding()) {
    refuse(*tensor, ", not one float");
  }
  const float value = tensor->floats().front();
  const float scale = tensor->name.ends_with(".input_scale") ? value : 1 / value;
  if (!std::isfinite(scale) || scale <= 0) {
    refuse(*tensor, " and holds ", value, ", which is not a valid scale");
  }
  return scale;
}

std::vector<float> Checkpoint::vector(const std::string& name, int64_t expected_size) const {
  return locate_vector(name, expected_size).floats();
}

}  // namespace nybble
