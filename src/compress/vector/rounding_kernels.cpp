// Each lane rounds one block, so a tile of kLanes blocks is 16 vectors, one for each place in a
// block. No step crosses lanes or fuses a product with a sum: the vectors' width changes no bit.

#include "compress/vector/rounding_kernels.h"

#include "backend/cpu/vector/lanes.h"
#include "format/codecs.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// E4M3 codes from the one that a block's largest weight sets, which wins ties. Smaller scales clip
/// that weight, and larger ones move it from the coarse top of E2M1's range. Wider searches gain
/// next to nothing.
constexpr int kSteps[] = {0, -1, -2, 1, 2, 3, 4, 5, 6};
constexpr int kLargestScale = 0x7E;

/// Sums are kept apart by a block's number modulo this, whatever kLanes is.
constexpr int64_t kSums = 16;

constexpr int32_t kExponentMask = 0x7F800000;
constexpr int32_t kOneBits = 0x3F800000;

struct Tile {
  Vec at[kNvfp4Block];
};

struct TileSums {
  Vec error;
  Vec signal;
};

NYBBLE_INLINE Ints each(int32_t value) {
  return value + Ints{};
}

NYBBLE_INLINE Ints smaller(Ints a, Ints b) {
  return a < b ? a : b;
}

NYBBLE_INLINE Ints larger(Ints a, Ints b) {
  return a > b ? a : b;
}

NYBBLE_INLINE Ints magnitude_bits(Vec values) {
  return as<Ints>(values) & 0x7FFFFFFF;
}

/// As `float_to_e4m3`, for the bits of values that are not negative.
NYBBLE_INLINE Ints to_e4m3(Ints bits) {
  const Ints size = smaller(bits, as<Ints>(splat(kE4m3Max)));
  const Ints subnormal = as<Ints>(as<Vec>(size) + 0x1p14F) & 0xF;
  const Ints normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3);
  return as<Vec>(size) < 0x1p-6F ? subnormal : normal;
}

NYBBLE_INLINE Vec from_e4m3(Ints codes) {
  const Vec subnormal = __builtin_convertvector(codes, Vec) * kE4m3Least;
  return codes < 8 ? subnormal : as<Vec>((codes + (120 << 3)) << 20);
}

/// Rounds magnitudes to E2M1, by adding a carrier whose last place is the grid's step there.
class OnGrid {
 public:
  NYBBLE_INLINE explicit OnGrid(Ints bits) {
    const Ints clipped = smaller(bits, as<Ints>(splat(kE2m1Max)));
    power_ = larger(clipped & kExponentMask, each(kOneBits));
    carrier_ = as<Vec>(power_ + (22 << 23));
    sum_ = as<Vec>(clipped) + carrier_;
  }

  NYBBLE_INLINE Vec value() const { return sum_ - carrier_; }

  /// The steps from zero, and two more for each doubling of the step.
  NYBBLE_INLINE Ints code() const { return (as<Ints>(sum_) & 7) + ((power_ - kOneBits) >> 22); }

 private:
  Ints power_;
  Vec carrier_;
  Vec sum_;
};

NYBBLE_INLINE void read_tile(Encoding encoding, const std::byte* from, Tile& tile) {
  if (encoding == Encoding::f32) {
    for (int64_t first = 0; first < kNvfp4Block; first += 4) {
      const Quad quad = read_quad(from + 4 * first, 4 * kNvfp4Block);
      for (int64_t word = 0; word < 4; ++word) {
        tile.at[first + word] = as<Vec>(quad.words[word]);
      }
    }
    return;
  }
  const bool is_f16 = encoding == Encoding::f16;
  for (int64_t first = 0; first < kNvfp4Block; first += 8) {
    const Quad quad = read_quad(from + 2 * first, 2 * kNvfp4Block);
    for (int64_t word = 0; word < 4; ++word) {
      const Words pair = quad.words[word];
      tile.at[first + 2 * word] = is_f16 ? from_f16(pair & 0xFFFFU) : as<Vec>(pair << 16);
      tile.at[first + 2 * word + 1] = is_f16 ? from_f16(pair >> 16) : as<Vec>(pair & 0xFFFF0000U);
    }
  }
}

/// ModelOpt's choice: the scale that gives the largest weight the top code.
NYBBLE_INLINE Ints scales_by_largest(const Tile& weights, float global_scale) {
  Ints largest = {};
  for (const Vec& place : weights.at) {
    largest = larger(largest, magnitude_bits(place));
  }
  const Ints scales = as<Ints>(as<Vec>(largest) / (kE2m1Max * global_scale));
  return to_e4m3(scales == 0 ? each(kOneBits) : larger(scales, as<Ints>(splat(kE4m3Least))));
}

NYBBLE_INLINE Ints search_scales(const Tile& magnitudes, Ints start) {
  Ints best = start;
  Vec least = as<Vec>(each(kExponentMask));  // infinity
  for (const int step : kSteps) {
    const Ints codes = smaller(larger(start + step, each(1)), each(kLargestScale));
    const Vec scales = from_e4m3(codes);
    const Vec inverses = 1 / scales;
    Vec errors = {};
    for (const Vec& place : magnitudes.at) {
      const Vec error = OnGrid(as<Ints>(place * inverses)).value() * scales - place;
      errors += error * error;
    }
    best = errors < least ? codes : best;
    least = errors < least ? errors : least;
  }
  return best;
}

/// Rounds the first kLanes blocks of `run`.
TileSums round_tile(const BlockRun& run) {
  Tile weights;
  read_tile(run.encoding, run.weights, weights);
  Tile magnitudes;
  for (int64_t place = 0; place < kNvfp4Block; ++place) {
    magnitudes.at[place] = as<Vec>(magnitude_bits(weights.at[place])) / run.global_scale;
  }
  Ints scale_codes = scales_by_largest(weights, run.global_scale);
  if (run.searches) {
    scale_codes = search_scales(magnitudes, scale_codes);
  }

  const Vec scales = from_e4m3(scale_codes);
  const Vec units = scales * run.global_scale;
  TileSums sums = {};
  Words packed[2] = {};
  for (int64_t half = 0; half < 2; ++half) {
    for (int64_t nibble = 0; nibble < 8; ++nibble) {
      const Vec quotient = weights.at[8 * half + nibble] / units;
      const OnGrid nearest(magnitude_bits(quotient));
      packed[half] |= as<Words>(nearest.code() | ((quotient < 0) & 8)) << (4 * nibble);
      const Vec magnitude = magnitudes.at[8 * half + nibble];
      const Vec error = nearest.value() * scales - magnitude;
      sums.error += error * error;
      sums.signal += magnitude * magnitude;
    }
  }
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    write<uint32_t>(run.codes + 8 * lane, packed[0][lane]);
    write<uint32_t>(run.codes + 8 * lane + 4, packed[1][lane]);
    run.block_scales[lane] = static_cast<uint8_t>(scale_codes[lane]);
  }
  return sums;
}

/// Rounds fewer than kLanes blocks, among zeros.
TileSums round_short_tile(const BlockRun& run, int64_t block_bytes) {
  std::byte weights[kLanes * kNvfp4Block * sizeof(float)] = {};
  uint8_t codes[kLanes * kNvfp4Block / 2];
  uint8_t block_scales[kLanes];
  std::memcpy(weights, run.weights, run.blocks * block_bytes);
  BlockRun padded = run;
  padded.weights = weights;
  padded.codes = codes;
  padded.block_scales = block_scales;
  const TileSums sums = round_tile(padded);
  std::memcpy(run.codes, codes, run.blocks * kNvfp4Block / 2);
  std::memcpy(run.block_scales, block_scales, run.blocks);
  return sums;
}

SquaredSums round_blocks(const BlockRun& run) {
  const int64_t block_bytes = kNvfp4Block * (run.encoding == Encoding::f32 ? 4 : 2);
  double errors[kSums] = {};
  double signals[kSums] = {};
  for (BlockRun rest = run; rest.blocks > 0;) {
    const TileSums sums =
        rest.blocks < kLanes ? round_short_tile(rest, block_bytes) : round_tile(rest);
    const int64_t first = (run.blocks - rest.blocks) % kSums;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      errors[first + lane] += sums.error[lane];
      signals[first + lane] += sums.signal[lane];
    }
    const int64_t done = rest.blocks < kLanes ? rest.blocks : kLanes;
    rest.blocks -= done;
    rest.weights += done * block_bytes;
    rest.codes += done * kNvfp4Block / 2;
    rest.block_scales += done;
  }
  SquaredSums total = {0, 0};
  for (int64_t index = 0; index < kSums; ++index) {
    total.error += errors[index];
    total.signal += signals[index];
  }
  return total;
}

template <typename Bits, Bits kMagnitude>
uint32_t largest_of(const std::byte* weights, int64_t count) {
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = static_cast<Bits>(read<Bits>(weights + i * sizeof(Bits)) & kMagnitude);
    largest = bits > largest ? bits : largest;
  }
  return static_cast<uint32_t>(largest);
}

uint32_t largest_bits(Encoding encoding, const std::byte* weights, int64_t count) {
  return encoding == Encoding::f32 ? largest_of<int32_t, 0x7FFFFFFF>(weights, count)
                                   : largest_of<int16_t, 0x7FFF>(weights, count);
}

}  // namespace

const RoundingKernels kRounding = {largest_bits, round_blocks};

}  // namespace nybble::cpu::NYBBLE_ISA
