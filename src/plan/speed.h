#pragma once

#include "plan/duration.h"
#include "plan/hardware.h"
#include "plan/share.h"

namespace nybble::plan {

/// The times of one step of training, or of one batch of requests from prompts to whole replies.
struct Speed {
  Duration prefill;
  Duration decode;
  Duration training;
  /// For one more token of each running sequence, halfway through the replies.
  double token_seconds = 0;

  Duration total() const { return prefill + decode + training; }
};

Speed estimate_speed(const Share& share, const Job& job, const Setup& setup,
                     const Hardware& hardware);

}  // namespace nybble::plan
