#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/backend.h"
#include "comm/crew.h"
#include "comm/transport.h"

namespace nybble {

/// Moves a GPU's tensors with NCCL, which is the first of `libraries` that loads. Every rank of the
/// crew calls it. Ranks may share a GPU: they then pose as separate machines, which is slow.
std::shared_ptr<Transport> connect_nccl(const std::shared_ptr<Crew>& crew,
                                        std::shared_ptr<Backend> backend,
                                        std::span<const std::string> libraries);

}  // namespace nybble
