#pragma once

// Scratch files, and a check of error messages.

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "format/checkpoint.h"
#include "format/safetensors.h"

/// Expects `statement` to throw an Error whose message holds `text`.
#define EXPECT_ERROR(statement, text) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, text, nybble::scratch::error_of([&] { statement; }))

namespace nybble::scratch {

namespace fs = std::filesystem;

template <typename Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

/// A fresh folder, removed afterwards.
class Folder : public fs::path {
 public:
  Folder() {
    std::string name = (fs::temp_directory_path() / "nybble-test-XXXXXX").string();
    require(::mkdtemp(name.data()) != nullptr, "cannot create ", name);
    assign(name);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(*this, ignored);
  }
};

inline void put(const fs::path& file, const std::string& contents) {
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
}

inline std::string contents(const fs::path& file) {
  std::ifstream input(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(input), {}};
}

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    names.insert(entry.path().filename().string());
  }
  return names;
}

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string bytes_of(const StoredTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

struct Blob {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;  ///< padded with zeros

  bool operator==(const Blob&) const = default;
};

using Blobs = std::map<std::string, Blob>;

inline Blob f32(std::vector<int64_t> shape, const std::vector<float>& values = {}) {
  return {"F32", std::move(shape), bytes_of(values)};
}

inline void put_tensors(const fs::path& file, const Blobs& blobs) {
  std::vector<TensorHeader> headers;
  std::string data;
  for (const auto& [name, blob] : blobs) {
    headers.push_back({name, blob.dtype, blob.shape});
    data += blob.bytes;
    data.append(headers.back().bytes() - blob.bytes.size(), '\0');
  }
  fs::create_directories(file.parent_path());
  SafetensorsWriter writer(file, headers, {}, Durability::cached);
  writer.append(data.data(), std::ssize(data));
  writer.commit();
}

inline Blobs tensors_in(const fs::path& folder) {
  Blobs blobs;
  const Checkpoint checkpoint(folder);
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    blobs[name] = {tensor.dtype, tensor.shape, bytes_of(tensor)};
  }
  return blobs;
}

/// Rewrites the tensors of a model that has one file.
template <typename Change>
void edit_tensors(const fs::path& folder, const Change& change) {
  Blobs blobs = tensors_in(folder);
  change(blobs);
  put_tensors(folder / "model.safetensors", blobs);
}

}  // namespace nybble::scratch
