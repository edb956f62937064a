#pragma once

// nlohmann's own parser takes quadratic time over an ordered object, hides repeated keys, and lets
// nesting overflow the stack. Whatever becomes a `Json` is read here instead.

#include <functional>
#include <string>
#include <string_view>

#include "format/json.h"

namespace nybble {

/// An error's message is `lead`, a colon and the cause. Of repeated keys, the last gives the value.
Json parse_json(std::string_view text, const std::string& lead);

using MemberVisitor = std::function<void(const std::string& key, const Json& value)>;

/// Visits each member of an object, repeated ones too, and holds only one at a time.
void for_each_member(std::string_view text, const std::string& lead, const MemberVisitor& visit);

}  // namespace nybble
