#pragma once

// Distillation. The loss is the mean of KL(teacher ‖ student) over all of a step's targets.

#include "train/teacher.h"
#include "train/trainer.h"

namespace nybble {

/// Leaves the loss's gradients in the trainer, and updates nothing.
Divergences distill_gradients(Trainer& trainer, const Teacher& teacher,
                              std::span<const Example> examples);

/// The figures alone, for held-out data.
Divergences distill_loss(const AdaptedModel& student, const Teacher& teacher,
                         std::span<const Example> examples, int64_t batch_tokens = 4096);

}  // namespace nybble
