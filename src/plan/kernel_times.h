#pragma once

// The time that one rank's kernels and collectives take, with the weights at hand.

#include "plan/duration.h"
#include "plan/hardware.h"
#include "plan/share.h"

namespace nybble::plan {

/// What a family of kernels reaches of the device's rate of arithmetic, or for `reading` of its
/// memory's.
struct ProductShares {
  double reading = 0;
  double bf16 = 0;
  double nvfp4 = 0;
  double indexer = 0;
};

struct AttentionShares {
  double forward = 0;
  double backward = 0;
};

class KernelTimes {
 public:
  /// Both must outlive it.
  KernelTimes(const Share& share, const Hardware& hardware);

  Duration forward(size_t layer, const Pass& pass) const;
  /// Without the forward pass that recomputation adds.
  Duration backward(size_t layer, const Pass& pass) const;

  /// From the final states to a token of each sequence.
  Duration sampling(int64_t rows) const;
  /// From the final states to the targets' scores, and back.
  Duration scoring(int64_t rows) const;

  /// Reading and writing that many bytes of the device's memory.
  Duration traffic(double bytes) const;

  /// That many exchanges, in which a rank sends `bytes` in all to ranks up to `span` apart.
  Duration exchanges(double count, double bytes, int64_t span) const;

  /// The share of a rank's experts that a pass needs, if routing is uniform.
  double experts_needed(size_t layer, const Pass& pass) const;

 private:
  Duration kernel(double bytes, double flops, double flop_share) const;
  /// One product with a matrix, in either direction.
  Duration product(const HeldMatrix& matrix, int64_t rows, double needed = 1) const;
  Duration products(size_t layer, const Pass& pass, bool backward) const;
  Duration attention(size_t layer, const Pass& pass) const;
  Duration attention_gradient(const Pass& pass) const;
  Duration between_products(size_t layer, const Pass& pass, bool backward) const;

  const Share* share_;
  const Hardware* hardware_;
  ProductShares products_;
  AttentionShares attention_;
};

}  // namespace nybble::plan
