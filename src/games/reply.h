#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "games/world.h"

namespace nybble::platformer {

/// The shortest reply that means these buttons, such as "right run jump" or "wait".
std::string spell(Buttons buttons);

/// The buttons named by the last sentence or line of a reply that names any, in any case, order
/// or markup. Reasoning in <think> tags is skipped, and so is a button after "not" or "no". Nothing
/// if the reply names no button, or both directions at once.
std::optional<Buttons> parse_reply(std::string_view reply);

}  // namespace nybble::platformer
