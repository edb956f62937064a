#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "format/files.h"
#include "format/matrix.h"

namespace nybble {

/// What a safetensors header says of one tensor.
struct TensorHeader {
  std::string name;
  std::string dtype;  ///< as the format spells it: "F32", "BF16", "U8", "F8_E4M3", "I64"...
  std::vector<int64_t> shape;

  int64_t size() const;
  int64_t bytes() const;

  /// Nothing unless the type is F32, F16 or BF16.
  std::optional<Encoding> float_encoding() const;

  /// "BF16 [64, 32]", for messages.
  std::string description() const;
};

/// A tensor in a mapped file, at any alignment.
struct StoredTensor : TensorHeader {
  const std::byte* data = nullptr;
  std::shared_ptr<const MappedFile> file;

  /// A float tensor as rows of its last dimension. Any other type is an error.
  HostMatrix as_matrix() const;
  std::vector<float> floats() const;

  /// Takes the tensor out of the process's resident memory. It stays readable.
  void release() const { file->release(data, bytes()); }
};

using TensorMap = std::map<std::string, StoredTensor>;
using Metadata = std::map<std::string, std::string>;

/// A memory-mapped safetensors file, whose header has been checked against its size.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const TensorMap& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }

  /// An absent tensor is an error that names it.
  const StoredTensor& at(const std::string& name) const;

 private:
  std::filesystem::path path_;
  TensorMap tensors_;
  Metadata metadata_;
};

/// Streams a safetensors file, which appears whole on `commit` or not at all.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<TensorHeader>& tensors,
                    const Metadata& metadata = {}, Durability durability = Durability::synced);

  /// Takes the tensors' bytes in the order of their declaration, in pieces of any size.
  void append(const void* data, int64_t bytes);

  int64_t remaining_bytes() const { return remaining_; }
  void commit();

 private:
  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  OutputFile file_;
  std::vector<Extent> unwritten_;  ///< by tensor
  size_t current_ = 0;
  int64_t remaining_ = 0;
};

}  // namespace nybble
