#pragma once

#include <memory>

#include "backend/backend.h"

namespace nybble::cpu {

/// Plain copies, within `arena`, which must outlive it.
std::shared_ptr<Link> make_link(const Arena& arena);

}  // namespace nybble::cpu
