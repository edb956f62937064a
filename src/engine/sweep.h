#pragma once

#include <functional>
#include <span>
#include <vector>

#include "engine/packs.h"

namespace nybble {

/// Takes a pack's final states. With a tape, it must seed the gradient of what it computes there.
using StatesVisitor = std::function<void(size_t pack, const Var& states)>;

/// The sweeps are as few as can be, and about equal: a short one has no work to hide its copies.
int64_t packs_per_sweep(int64_t packs, int64_t batch_tokens, int64_t sweep_tokens);

/// The runs of packs, each of up to `batch_tokens`, that go through a layer before the next.
std::vector<std::span<const Pack>> sweeps_of(const Model& model, std::span<const Pack> packs,
                                             int64_t batch_tokens);

/// Runs the model on the packs, visits them in order, and with a tape passes their gradients back.
///
/// If the model's weights or state wait on the host, a sweep takes many packs through each layer,
/// which is then fetched once in each direction. Every sum keeps its order, and so its bits.
void run_packs(const Model& model, std::span<const Pack> packs, int64_t batch_tokens,
               const Adapter* adapter, Tape* tape, const StatesVisitor& visit);

}  // namespace nybble
