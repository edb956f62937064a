#pragma once

// Supervised fine-tuning. The loss is the mean of -log p over all of a step's targets.

#include "train/trainer.h"

namespace nybble {

struct SftMetrics {
  double loss = 0;
  int64_t tokens = 0;  ///< targets
  double gradient_norm = 0;
};

/// Leaves the loss's gradients in the trainer, and updates nothing.
SftMetrics sft_gradients(Trainer& trainer, std::span<const Example> examples);

SftMetrics sft_step(Trainer& trainer, std::span<const Example> examples, float learning_rate);

/// The loss alone, for held-out data.
double sft_loss(const Trainer& trainer, std::span<const Example> examples);

}  // namespace nybble
