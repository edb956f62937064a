#pragma once

// Granite's files keep a layer's mixture under names that no module of the model has.

#include <array>
#include <string>
#include <string_view>
#include <utility>

namespace nybble {

constexpr const char* kGraniteGateAndUp = "block_sparse_moe.input_linear.weight";
constexpr const char* kGraniteDown = "block_sparse_moe.output_linear.weight";
constexpr const char* kGraniteRouter = "block_sparse_moe.router.layer.weight";

/// The name that transformers gives a file's tensor in memory. Most keep theirs.
inline std::string loaded_name(const std::string& stored) {
  constexpr std::array<std::pair<std::string_view, const char*>, 3> kRenamings = {{
      {kGraniteGateAndUp, "block_sparse_moe.experts.gate_up_proj"},
      {kGraniteDown, "block_sparse_moe.experts.down_proj"},
      {kGraniteRouter, "block_sparse_moe.router.weight"},
  }};
  for (const auto& [old_end, new_end] : kRenamings) {
    if (stored.ends_with(old_end)) {
      return stored.substr(0, stored.size() - old_end.size()) + new_end;
    }
  }
  return stored;
}

}  // namespace nybble
