#include "compress/saved_states.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <vector>

#include "format/safetensors.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersion = "nybble states 1\n";
constexpr const char* kIdentity = "identity";
constexpr const char* kUnfinished = "next";

/// A whole set's folder is named by its layer's number.
std::optional<size_t> layer_of(const fs::path& set) {
  const std::string name = set.filename().string();
  size_t layer = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), layer);
  return error == std::errc() && *end == 0 ? std::optional(layer) : std::nullopt;
}

fs::path file_of(const fs::path& set, size_t batch) {
  return set / str(batch, ".safetensors");
}

fs::path make_temporary_folder() {
  std::string pattern = (fs::temp_directory_path() / "nybble-states-XXXXXX").string();
  require(::mkdtemp(pattern.data()) != nullptr, "cannot create the folder ", pattern);
  return pattern;
}

const char* stored_type(DType dtype) {
  if (dtype == DType::i32) {
    return "I32";
  }
  return dtype == DType::f32 ? "F32" : "BF16";
}

Tensor upload(Backend& backend, const StoredTensor& stored) {
  for (const DType dtype : {DType::bf16, DType::f32, DType::i32}) {
    if (stored.dtype == stored_type(dtype) && stored.shape.size() == 2) {
      Tensor tensor = backend.empty(dtype, {stored.shape[0], stored.shape[1]});
      backend.write(stored.data, tensor);
      return tensor;
    }
  }
  fail(stored.file->path().string(), ": ", stored.name, " is ", stored.description());
}

}  // namespace

SavedStates::SavedStates(const fs::path& work, const std::string& identity)
    : temporary_(work.empty()), folder_(temporary_ ? make_temporary_folder() : work / "states") {
  make_folder(folder_);
  const fs::path file = folder_ / kIdentity;
  const std::string text = kVersion + identity;
  const bool same = is_present(file) && MappedFile(file).text() == text;
  if (same) {
    for (const auto& entry : fs::directory_iterator(folder_)) {
      layer_ = std::max(layer_, layer_of(entry.path()));
    }
  } else {
    fs::remove(file);
  }
  remove_stale_sets();
  write_text(file, text);
}

SavedStates::~SavedStates() {
  if (temporary_) {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
}

BatchStates SavedStates::read(Backend& backend, size_t batch) const {
  const SafetensorsFile file(file_of(folder_ / str(layer()), batch));
  return {upload(backend, file.at("hidden")),
          file.tensors().contains("selection") ? upload(backend, file.at("selection")) : Tensor()};
}

void SavedStates::require_space(int64_t bytes) const {
  require_disk_space(folder_, bytes);
}

void SavedStates::begin() const {
  fs::remove_all(folder_ / kUnfinished);
  make_folder(folder_ / kUnfinished);
}

void SavedStates::write(Backend& backend, size_t batch, const BatchStates& states) const {
  std::vector<TensorHeader> headers;
  std::vector<Tensor> tensors;
  for (const auto& [name, tensor] :
       {std::pair("hidden", states.hidden), std::pair("selection", states.selection)}) {
    if (tensor) {
      headers.push_back({name, stored_type(tensor.dtype()), {tensor.rows(), tensor.cols()}});
      tensors.push_back(tensor);
    }
  }
  SafetensorsWriter writer(file_of(folder_ / kUnfinished, batch), headers, {},
                           temporary_ ? Durability::cached : Durability::synced);
  for (const Tensor& tensor : tensors) {
    const auto bytes = std::make_unique_for_overwrite<std::byte[]>(tensor.bytes());
    backend.read(tensor, bytes.get());
    writer.append(bytes.get(), tensor.bytes());
  }
  writer.commit();
}

void SavedStates::commit(size_t layer) {
  fs::rename(folder_ / kUnfinished, folder_ / str(layer));
  layer_ = layer;
  remove_stale_sets();
}

void SavedStates::clear() {
  if (layer_) {
    // A set that is half deleted must not keep its number.
    fs::remove_all(folder_ / kUnfinished);
    fs::rename(folder_ / str(*layer_), folder_ / kUnfinished);
    layer_.reset();
  }
  remove_stale_sets();
}

void SavedStates::remove_stale_sets() const {
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::optional<size_t> layer = layer_of(entry.path());
    if (layer ? layer != layer_ : entry.path().filename() == kUnfinished) {
      fs::remove_all(entry.path());
    }
  }
}

}  // namespace nybble
