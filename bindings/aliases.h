#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace nybble {

using Count = std::optional<int64_t>;
using Names = std::vector<std::string>;

}  // namespace nybble
