#pragma once

// How Hopper's attention kernels bring queries and keys to the tensor cores.
//
// An "item" is 64 heads of one token. It goes down the token's list of keys a "tile" of 64 at a
// time. In shared memory, an item's queries and a tile's keys are nine "panels" of 64 columns. One
// group of warps gathers them while the others compute. So that neither side waits for a whole
// tile, keys are handed over a pair of panels at a time, and given back in two parts: the four left
// panels and the five right ones.

#include "backend/cuda/hopper/wgmma.cuh"
#include "backend/cuda/key_layout.cuh"
#include "backend/cuda/tile.cuh"

namespace nybble::cuda::hopper {

constexpr int kTile = 64;
constexpr int kKeyDim = 576;
constexpr int kValueDim = 512;
constexpr int kKeyPanels = kKeyDim / kTile;
constexpr int kValuePanels = kValueDim / kTile;
constexpr int kLeftPanels = kValuePanels / 2;
constexpr int kGroupWarps = kGroupThreads / kWarp;

using Panel = FixedTile<kTile, 2 * kTile>;
constexpr int kKeyTileBytes = kKeyPanels * Panel::kBytes;
/// A product goes 16 deep, so a panel takes four. Transposed, they are this far apart.
constexpr int kPanelSteps = kTile / 16;
constexpr int kStepBytes = Panel::kBytes / kPanelSteps;

/// Panels start at multiples of this, and a kernel asks for as much again to get there.
constexpr int kPanelAlignment = 1024;

__device__ inline uint32_t first_panel() {
  return (dynamic_shared() + kPanelAlignment - 1) & ~(kPanelAlignment - 1);
}

__device__ inline int group_index() {
  return uniform(static_cast<int>(threadIdx.x / kGroupThreads));
}

__device__ inline int thread_in_group() {
  return static_cast<int>(threadIdx.x % kGroupThreads);
}

__device__ inline int warp_in_group() {
  return thread_in_group() / kWarp;
}

/// The same pointer. Not knowing how it was made, the compiler adds constants to it for free.
template <typename T>
__device__ const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

/// Where one sequence's keys are stored.
class Pages {
 public:
  __device__ Pages(const DeviceLayout& layout, int sequence)
      : first_rows_(opaque(layout.pages + sequence * layout.most_pages)), bits_(layout.page_bits) {}

  __device__ int row(uint32_t position) const {
    return __ldcg(first_rows_ + (position >> bits_)) + (position & ((1 << bits_) - 1));
  }

 private:
  const int* first_rows_;
  int bits_;
};

/// The keys that one token reads.
struct KeyList {
  const int* selected;  ///< their positions, or null if they are 0, 1, 2 and so on
  int sequence;
  int length;

  __device__ int tiles() const { return pieces(length, kTile); }
  __device__ int position(int place) const { return selected != nullptr ? selected[place] : place; }
};

/// Lists and pages are read past L1, which may be stale in a kernel that has started early.
struct LatentProblem {
  const bf16* queries;
  const bf16* keys;
  const int* selection;  ///< or null
  DeviceLayout layout;
  int top_k;  ///< without a selection, a bound on the keys
  int token_items;
  int items;
  int most_tiles;  ///< in any list
  float scale;

  explicit LatentProblem(const Attention& a)
      : queries(activations(a.queries)),
        keys(activations(a.keys)),
        selection(a.selection.data<int>()),
        layout(a.layout),
        top_k(static_cast<int>(a.selection ? a.selection.cols() : a.layout.max_keys)),
        token_items(static_cast<int>(a.heads / kTile)),
        items(static_cast<int>(a.queries.rows()) * token_items),
        most_tiles(pieces(std::min(top_k, static_cast<int>(a.layout.max_keys)), kTile)),
        scale(a.scale) {}

  __device__ KeyList list_of_token(int token) const {
    return {selection != nullptr ? selection + int64_t{token} * top_k : nullptr,
            __ldcg(layout.sequences + token), min(__ldcg(layout.positions + token) + 1, top_k)};
  }

  __device__ KeyList list(int item) const { return list_of_token(item / token_items); }

  /// Means nothing past the list's end, but need not wait to learn where that is.
  __device__ int key_position(const KeyList& list, int place) const {
    return selection != nullptr ? __ldcg(list.selected + min(place, top_k - 1)) : place;
  }
};

/// The row of a tile that this thread of the gathering group finds in device memory.
__device__ inline int row_to_find() {
  return thread_in_group() % 4 * 16 + thread_in_group() / 8;
}

/// The four rows of a tile that this thread and seven neighbours copy.
template <int kWidth>
class OwnRows {
 public:
  /// `found` is the row of `matrix` that goes to row_to_find(), or negative for zeros.
  __device__ OwnRows(const bf16* matrix, int found) : matrix_(matrix) {
    unrolled<kCount>([&](int i) { rows_[i] = __shfl_sync(kAllLanes, found, i, kCount); });
  }

  /// Starts copying panels [begin, end), which are constants.
  __device__ __forceinline__ void copy(uint32_t tile, int begin = 0,
                                       int end = kWidth / kTile) const {
    const int col = thread_in_group() % 8 * 8;
    const uint32_t to = Panel{tile}.at(thread_in_group() / 8, 2 * col);
    unrolled<kCount, kWidth / kTile>([&](int i, int panel) {
      const bf16* from = opaque(matrix_ + col + int64_t{max(rows_[i], 0)} * kWidth);
      if (begin <= panel && panel < end) {
        copy_async<16>(to + panel * Panel::kBytes + i * kStepBytes, from + panel * kTile,
                       rows_[i] >= 0);
      }
    });
  }

 private:
  static constexpr int kCount = 4;

  const bf16* matrix_;
  int rows_[kCount];
};

/// Every reading warp calls it when it is done with some shared memory.
__device__ inline void release(Barrier emptied) {
  __syncwarp();
  emptied.arrive_as_warp();
}

/// One use of some shared memory that a group fills and others read.
struct Slot {
  static constexpr int kBytes = 2 * Barrier::kBytes;
  Barrier filled;
  uint32_t use;  ///< counts from zero

  __device__ Barrier emptied() const { return filled + 1; }

  __device__ void initialize(int fillers, int readers) const {
    filled.initialize(fillers);
    emptied().initialize(readers);
  }

  __device__ void await_room() const { emptied().wait(~use % 2); }
  __device__ void await_contents() const { filled.wait(use % 2); }
  __device__ void release() const { hopper::release(emptied()); }
};

/// A block's room for `kStages` tiles of keys, which the tiles take in turn.
template <int kStages>
class KeyRing {
  static constexpr int kPairs = pieces(kKeyPanels, 2);
  static constexpr int kStageBarriers = kPairs + 2;

 public:
  static constexpr int kBytes = kStages * kKeyTileBytes;
  static constexpr int kBarrierBytes = kStages * kStageBarriers * Barrier::kBytes;

  __device__ KeyRing(uint32_t tiles, uint32_t barriers) : tiles_(tiles), barriers_{barriers} {}

  __device__ void initialize(int reading_warps) const {
    unrolled<kStages, kStageBarriers>([&](int stage, int i) {
      (barriers_ + (stage * kStageBarriers + i))
          .initialize(i < kPairs ? kGroupThreads : reading_warps);
    });
  }

  __device__ void release_left() const { release(emptied(0)); }
  __device__ void release_right() const { release(emptied(1)); }
  __device__ void advance() { ++turn_; }

  /// Gathers a list's tile, and ends the turn.
  __device__ void gather(const LatentProblem& p, const KeyList& list, int index) {
    const Pages pages(p.layout, list.sequence);
    const int place = index * kTile + row_to_find();
    const int position = p.key_position(list, place);
    const OwnRows<kKeyDim> rows(p.keys, place < list.length ? pages.row(position) : -1);
    unrolled<kPairs>([&](int pair) {
      if (pair == 0 || 2 * pair == kLeftPanels) {
        emptied(pair == 0 ? 0 : 1).wait(1 - parity());
      }
      rows.copy(tile(), 2 * pair, min(2 * pair + 2, kKeyPanels));
      filled(pair).arrive_after_copies();
    });
    advance();
  }

  /// The dot products of an item's `vectors` with this turn's keys, over `kPanels` panels. The
  /// result has a row a head, or with `kByKey` a row a key.
  template <int kPanels, bool kByKey = false>
  __device__ void dot_products(uint32_t vectors, float (&dots)[kTile / 2]) const {
    const SharedOperand first = SharedOperand::at(kByKey ? tile() : vectors);
    const SharedOperand second = SharedOperand::at(kByKey ? vectors : tile());
    unrolled<kPanels, kPanelSteps>([&](int panel, int step) {
      if (panel % 2 == 0 && step == 0) {
        filled(panel / 2).wait(parity());
        begin_products();
      }
      const int offset = panel * Panel::kBytes + 32 * step;
      Wgmma<kTile>::add(dots, first + offset, second + offset, offset);
    });
    commit_products();
    await_products();
    pin<kTile / 2>(dots);
  }

  /// This turn's keys from a panel on, as the right operand of a sum over keys.
  __device__ SharedOperand columns_from(int panel) const {
    return SharedOperand::at(tile() + panel * Panel::kBytes, Panel::kBytes);
  }

 private:
  __device__ uint32_t tile() const { return tiles_ + turn_ % kStages * kKeyTileBytes; }
  __device__ uint32_t parity() const { return turn_ / kStages % 2; }
  __device__ Barrier filled(int pair) const {
    return barriers_ + (turn_ % kStages * kStageBarriers + pair);
  }
  __device__ Barrier emptied(int side) const { return filled(kPairs + side); }

  uint32_t tiles_;
  Barrier barriers_;
  uint32_t turn_ = 0;
};

/// Starts copying an item's rows of `matrix`.
template <int kWidth>
__device__ void copy_item(const bf16* matrix, int item, uint32_t to) {
  OwnRows<kWidth>(matrix, item * kTile + row_to_find()).copy(to);
}

__device__ inline float power_of_two(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// A Square as a left operand.
__device__ inline Fragment round_square(const float* square) {
  Fragment rounded;
  unrolled<4>([&](int i) { rounded[i] = round_pair(square[2 * i], square[2 * i + 1]); });
  return rounded;
}

/// Writes a warp's 16 rows of sums from `corner` on. Neighbouring lanes swap pairs, so that every
/// store fills whole sectors.
template <int kColumns>
__device__ void write_rows(const float* sums, bf16* corner, int pitch) {
  const int lane = lane_index();
  const bool odd = lane % 2 == 1;
  bf16* own = corner + lane / 4 * pitch + lane % 2 * 8 + lane % 4 / 2 * 4;
  unrolled<kColumns / 16>([&](int square) {
    const Fragment pairs = round_square(sums + Square::kSize * square);
    unrolled<2>([&](int half) {
      const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? pairs[half] : pairs[2 + half], 1);
      *reinterpret_cast<uint2*>(own + 8 * half * pitch + 16 * square) =
          odd ? uint2{swapped, pairs[2 + half]} : uint2{pairs[half], swapped};
    });
  });
}

}  // namespace nybble::cuda::hopper
