#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace nybble {

/// One adapted linear layer, which gains scale * B A.
struct LoraEntry {
  std::string module;  ///< as the checkpoint names it, with global expert numbers
  Shape shape;         ///< [out, in]
  int64_t rank = 0;
  float scale = 1;
};

struct LoraValues {
  std::vector<float> a;  ///< [rank, in]
  std::vector<float> b;  ///< [out, rank]
};

/// A PEFT LoRA folder, memory-mapped.
class AdapterFile {
 public:
  explicit AdapterFile(const std::filesystem::path& folder);

  /// Accounts for every tensor in the file.
  const std::vector<LoraEntry>& entries() const;
  LoraValues read(size_t entry) const;
};

/// Writes a PEFT LoRA folder in f32, asking for one entry's values at a time. A failure leaves
/// what was there before.
void write_adapter(const std::filesystem::path& folder, const std::string& base_model,
                   const std::vector<LoraEntry>& entries,
                   const std::function<LoraValues(size_t entry)>& values);

}  // namespace nybble
