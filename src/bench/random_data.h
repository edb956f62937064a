#pragma once

// Gigabytes of random values, made on the device in milliseconds. Each array is a random sequence
// of short pieces of a small pool, so the host can work out any element without reading it back.

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/backend.h"

namespace nybble::bench {

/// Names one random weight: `matrices` of `shape`.
struct RandomWeight {
  uint64_t seed = 0;
  int64_t matrices = 1;
  Shape shape;
  bool nvfp4 = false;  ///< in place of bf16

  int64_t bytes() const { return matrices * shape.size() * (nvfp4 ? 9 : 32) / 16; }
};

class RandomData {
 public:
  /// Weights have about this standard deviation, as in an untrained model. Activations have 1.
  static constexpr float kWeightDeviation = 0.02F;

  RandomData(Backend& backend, uint64_t seed);

  Tensor activations(uint64_t seed, DType dtype, Shape shape) const;

  /// The elements of a bf16 weight, its matrices stacked.
  Tensor stacked(const RandomWeight& weight) const;
  /// Its matrices, which lie on the device.
  std::vector<HostMatrix> matrices(const RandomWeight& weight) const;
  std::shared_ptr<const Weight> load(const RandomWeight& weight) const;
  double element(const RandomWeight& weight, int64_t matrix, int64_t row, int64_t col) const;

 private:
  class Pool {
   public:
    Pool(Backend& backend, std::vector<uint16_t> values);

    /// A new array of at least `bytes`.
    std::shared_ptr<std::byte> draw(Backend& backend, uint64_t seed, int64_t bytes) const;
    /// The 16 bits at `index` of that array.
    uint16_t at(uint64_t seed, int64_t index) const;

   private:
    std::vector<uint16_t> values_;
    Tensor pieces_;
  };

  Backend* backend_;
  Pool activations_;
  Pool weights_;
  Pool codes_;
  Pool scales_;
};

}  // namespace nybble::bench
