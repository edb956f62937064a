#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "format/checkpoint.h"
#include "format/safetensors.h"

namespace nybble {

/// One adapted linear layer, which gains scale * B A.
struct LoraEntry {
  std::string module;  ///< as the checkpoint names it, with global expert numbers
  Shape shape;         ///< [out, in]
  int64_t rank = 0;
  float scale = 1;
  bool shared_a = false;  ///< all of the layer's experts have this same factor
  bool shared_b = false;
};

/// In a file's metadata: the shared factors, as "<module>.lora_A" with `*` for the expert's number,
/// between commas. The file repeats them for each expert, so that every reader can take it.
constexpr const char* kSharedFactorsKey = "nybble_shared_factors";

/// A routed expert's module, with `*` for its number. Any other stays as it is.
std::string for_any_expert(const std::string& module);

struct LoraValues {
  std::vector<float> a;  ///< [rank, in]
  std::vector<float> b;  ///< [out, rank]
};

/// A PEFT LoRA folder, memory-mapped.
class AdapterFile {
 public:
  explicit AdapterFile(const std::filesystem::path& folder);

  /// PEFT saves a copy of the output head beside an adapter on it. Given the model's checkpoint,
  /// such a copy is accepted if it equals the model's.
  AdapterFile(const std::filesystem::path& folder, const Checkpoint* base);

  /// For what needs only the entries, and has no weights to compare such a copy with.
  static AdapterFile ignoring_copies(const std::filesystem::path& folder);

  /// Accounts for every tensor in the file.
  const std::vector<LoraEntry>& entries() const;
  LoraValues read(size_t entry) const;

 private:
  class Rules;

  /// Where an entry lies in its two tensors, which may hold many experts.
  struct Source {
    HostMatrix a;
    HostMatrix b;
    int64_t a_row = 0;  ///< the first
    int64_t b_row = 0;
    int64_t alternating = 1;  ///< the experts whose columns alternate in B
    int64_t expert = 0;       ///< and which of them this is
  };

  AdapterFile(const std::filesystem::path& folder, const Checkpoint* base, bool ignores_copies);

  void add_module(const std::string& module, const Source& source, const Rules& rules);
  void add_stack(const std::string& module, Source source, const Rules& rules);
  void add_cube(const std::string& module, const StoredTensor& a, const StoredTensor& b,
                const Rules& rules);
  void mark_shared(const Metadata& metadata);

  std::vector<LoraEntry> entries_;
  std::vector<Source> sources_;
};

/// Writes a PEFT LoRA folder in f32, asking for one entry's values at a time. A failure leaves
/// what was there before.
void write_adapter(const std::filesystem::path& folder, const std::string& base_model,
                   const std::vector<LoraEntry>& entries,
                   const std::function<LoraValues(size_t entry)>& values);

}  // namespace nybble
