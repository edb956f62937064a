#pragma once

#include <filesystem>

namespace nybble {

/// Rewrites a safetensors file of F32 tensors as the pickle of a dictionary of torch's tensors,
/// which is the only form in which SGLang takes an adapter over HTTP.
void write_torch_pickle(const std::filesystem::path& safetensors, const std::filesystem::path& out);

}  // namespace nybble
