#pragma once

#include <string>
#include <string_view>

namespace nybble {

/// A text file's bytes as UTF-8, without a byte-order mark. UTF-16 and UTF-32 are known by their
/// mark, or by the zeros of a first character that is ASCII; anything else is passed on unchecked.
/// `name` is the file's, for errors.
std::string as_utf8(std::string_view bytes, std::string_view name);

/// Whether `as_utf8` would change a text that starts with these four bytes.
bool needs_recoding(std::string_view start);

}  // namespace nybble
