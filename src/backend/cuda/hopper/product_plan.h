#pragma once

// What the host tells the product kernel. product_kernel.cuh says how the work is divided.

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/hopper/tensor_map.h"
#include "backend/cuda/hopper/tiling.h"
#include "backend/projections.h"

namespace nybble::cuda::hopper {

/// One term of a sum. A "part" is an expert or a head, and a "strip" is up to 64 features of a
/// result.
struct PlannedTerm {
  CUtensorMap map{};                     ///< of a bf16 weight, with a matrix for each part
  CUtensorMap x_map{};                   ///< if the plan's tokens come in boxes
  MatrixArray matrices;                  ///< what `map` describes
  const uint8_t* tiles = nullptr;        ///< of an NVFP4 weight
  const DeviceMatrix* table = nullptr;   ///< if experts have global scales of their own
  const DeviceMatrix* choice = nullptr;  ///< if the experts are only some of those in memory
  int64_t part_bytes = 0;                ///< these three step through `tiles`
  int strip_bytes = 0;
  int slice_bytes = 0;
  const void* x = nullptr;
  const int* rows = nullptr;  ///< or null, if x needs no gathering
  int depth = 0;              ///< of one head
  float scale = 1;
  bool frozen = false;  ///< no kernel writes the weight, so it may be read early

  constexpr int place_of(int part) const { return choice != nullptr ? choice[part].place : part; }
};

struct PlannedSum {
  void* y = nullptr;  ///< may be null in a gated plan
  bool wide = false;  ///< f32
  int features = 0;   ///< of one head
  int first_strip = 0;
  int first_term = 0;
  int terms = 0;
};

/// The size of a block's work: each group of warps makes `strips` strips of some tokens.
struct BlockShape {
  int groups;
  int strips;
  int most_tokens;
  int sharing;  ///< blocks that fit in a multiprocessor's registers

  constexpr int all_strips() const { return groups * strips; }
  /// Slices, of 64 of depth each, in a stage of a joint term. Barriers cost small stages too much.
  constexpr int slices(bool packed) const { return all_strips() <= (packed ? 2 : 1) ? 2 : 1; }
  constexpr bool operator==(const BlockShape&) const = default;
};

constexpr BlockShape kNarrow{.groups = 1, .strips = 1, .most_tokens = 64, .sharing = 3};
constexpr BlockShape kPaired{.groups = 1, .strips = 2, .most_tokens = 32, .sharing = 3};
constexpr BlockShape kWide{.groups = 2, .strips = 2, .most_tokens = 176, .sharing = 1};

constexpr int kTokenBytes = 2 * kSide;  ///< of one token in one slice
constexpr int kBf16TileBytes = 2 * kSide * kSide;
constexpr int kResultPitch = kSide + 4;  ///< in floats
constexpr int kResultBytes = 16 * kResultPitch * 4;

struct Plan {
  static constexpr int kMostTerms = nybble::kMostTerms;
  static constexpr int kMostSums = 4;

  PlannedTerm terms[kMostTerms];
  PlannedSum sums[kMostSums];
  int sum_count = 0;
  /// The first terms of each sum, which have one encoding and read the same x in all sums. The
  /// others, "side terms", are bf16, and are taken strip by strip.
  int joint_terms = 0;
  bool has_side_terms = false;
  bool transposed = false;
  bool accumulate = false;
  bool rounds_at_once = false;  ///< all results are bf16, and nothing is added to them
  void* gated = nullptr;        ///< if set, strips alternate between the two sums

  const int* expert_offsets = nullptr;
  int experts = 0;  ///< zero without offsets
  int heads = 1;
  int rows = 0;

  BlockShape shape{};
  int blocks = 0;
  int strip_features = kSide;  ///< fewer, to spread a small bf16 weight over more multiprocessors
  int strips = 0;
  int tile_tokens = 0;           ///< 8, 16, 32 or 64; with kWide any multiple of 16
  uint32_t tile_reciprocal = 0;  ///< 2^32 / tile_tokens, rounded up
  int items_in_tile = 0;
  bool boxed_tokens = false;     ///< the copy engine brings whole tiles of tokens
  bool settled_offsets = false;  ///< they may be read before earlier kernels have ended
  bool reads_weights_once = false;

  // Shared memory holds stages of weights and tokens, then results, barriers and the schedule.
  int stages = 0;
  int stage_bytes = 0;
  int tokens_offset = 0;  ///< in a stage
  int results_offset = 0;
  int barriers_offset = 0;
  int schedule_offset = 0;
  int shared_bytes = 0;

  constexpr int bf16_tile_bytes() const { return strip_features * kTokenBytes; }
  bool packed() const { return terms[0].tiles != nullptr; }
};

/// Fills in the plan from `shape` on, and its sums' first strips.
void divide_work(const Device& device, Plan& plan);

/// Instantiated in a file for each encoding of the joint terms and each direction.
template <bool kPacked, bool kTransposed>
void run_plan(const Device& device, const Plan& plan);

}  // namespace nybble::cuda::hopper
