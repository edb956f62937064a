#pragma once

#include <filesystem>
#include <string>

namespace nybble {

/// Writes an adapter's factors as the pickle that SGLang takes over HTTP, and returns the JSON of
/// its config. SGLang gives all modules one rank and one scale, so lower ranks are padded with
/// zeros and other scales go into B. An adapter of which SGLang would drop a part is refused.
std::string write_sglang_adapter(const std::filesystem::path& folder,
                                 const std::filesystem::path& pickle);

}  // namespace nybble
