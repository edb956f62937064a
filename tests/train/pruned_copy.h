#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <regex>
#include <vector>

#include "format/checkpoint.h"

namespace nybble {

/// Copies a model of tiny_model.h with only the experts `kept`, in that order.
inline void write_pruned_copy(const std::filesystem::path& source, const std::filesystem::path& out,
                              const std::vector<int>& kept) {
  const Checkpoint checkpoint(source);
  const std::regex expert(R"(\.experts\.(\d+)\.)");
  std::vector<TensorHeader> headers;
  std::string bytes;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const std::string_view own(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
    if (std::smatch match; std::regex_search(name, match, expert)) {
      const auto place = std::ranges::find(kept, std::stoi(match[1])) - kept.begin();
      if (place < std::ssize(kept)) {
        headers.push_back({str(match.prefix(), ".experts.", place, ".", match.suffix()),
                           tensor.dtype, tensor.shape});
        bytes += own;
      }
    } else if (name.find(".mlp.gate.") != std::string::npos) {
      headers.push_back(tensor);
      headers.back().shape[0] = std::ssize(kept);
      const size_t row = own.size() / tensor.shape[0];
      for (const int index : kept) {
        bytes += own.substr(index * row, row);
      }
    } else {
      headers.push_back(tensor);
      bytes += own;
    }
  }
  make_folder(out);
  SafetensorsWriter writer(out / "model.safetensors", headers, {}, Durability::cached);
  writer.append(bytes.data(), std::ssize(bytes));
  writer.commit();
  std::ofstream(out / "config.json") << std::regex_replace(
      std::string(MappedFile(source / "config.json").text()),
      std::regex(R"re(("(n_routed_experts|num_experts)": )\d+)re"), str("$01", kept.size()));
}

}  // namespace nybble
