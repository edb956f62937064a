#pragma once

// How Hopper's attention kernels bring queries and keys to the tensor cores.
//
// An "item" is 64 heads of one token. It goes down the token's list of keys a "tile" of 64 at a
// time. In shared memory, an item's queries and a tile's keys are nine "panels" of 64 columns. One
// group of warps gathers them while the others compute, and hands over a tile's four left panels
// apart from its five right ones, so that neither side waits for a whole tile.

#include <numbers>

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
constexpr float kLog2E = std::numbers::log2e_v<float>;

using Panel = FixedTile<kTile, 2 * kTile>;
constexpr int kTileBytes = kKeyPanels * Panel::kBytes;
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
    return __ldca(first_rows_ + (position >> bits_)) + (position & ((1 << bits_) - 1));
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

struct LatentProblem {
  const bf16* queries;
  const bf16* keys;
  const int* selection;  ///< or null
  DeviceLayout layout;
  int top_k;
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
            layout.sequences[token], min(layout.positions[token] + 1, top_k)};
  }

  __device__ KeyList list(int item) const { return list_of_token(item / token_items); }

  /// Where the key at a place in the list is stored, or -1 past the list's end.
  __device__ int key_row(const KeyList& list, const Pages& pages, int place) const {
    const int position = place < top_k ? list.position(place) : 0;
    return place < list.length ? pages.row(position) : -1;
  }
};

/// The rows of a tile that one thread of the gathering group helps to copy, or -1 for zeros.
class OwnRows {
 public:
  template <typename Source>
  __device__ explicit OwnRows(const Source& source) {
    unrolled<kCount>([&](int i) { rows_[i] = source(tile_row(i)); });
  }

  /// Starts copying panels [kBegin, kEnd) from `matrix`, which is `kWidth` wide.
  template <int kWidth, int kBegin = 0, int kEnd = kWidth / kTile>
  __device__ void copy(const bf16* matrix, uint32_t tile) const {
    const int col = thread_in_group() % 8 * 8;
    const uint32_t to = Panel{tile}.at(tile_row(0), 2 * col);
    unrolled<kCount>([&](int i) {
      const bf16* from = opaque(matrix + col + int64_t{max(rows_[i], 0)} * kWidth);
#pragma unroll
      for (int panel = kBegin; panel < kEnd; ++panel) {
        copy_async<16>(to + panel * Panel::kBytes + i * kStepBytes, from + panel * kTile,
                       rows_[i] >= 0);
      }
    });
  }

 private:
  static constexpr int kCount = 4;

  __device__ static int tile_row(int i) { return 16 * i + thread_in_group() / 8; }

  int rows_[kCount];
};

/// One use of some shared memory that a group fills and others read.
struct Slot {
  static constexpr int kBytes = 2 * Barrier::kBytes;
  Barrier filled;
  uint32_t use;  ///< counts from zero

  __device__ Barrier emptied() const { return filled + 1; }

  __device__ void initialize(int fillers, int reading_warps) const {
    filled.initialize(fillers);
    emptied().initialize(reading_warps);
  }

  __device__ void await_room() const { emptied().wait(~use % 2); }
  __device__ void await_contents() const { filled.wait(use % 2); }

  /// Every reading warp calls it when it is done.
  __device__ void release() const {
    __syncwarp();
    if (lane_index() == 0) {
      emptied().arrive();
    }
  }
};

/// A block's room for `kStages` tiles of keys, which the tiles take in turn.
template <int kStages>
class KeyRing {
 public:
  static constexpr int kBytes = kStages * kTileBytes;
  static constexpr int kBarrierBytes = 2 * kStages * Slot::kBytes;

  __device__ KeyRing(uint32_t tiles, uint32_t barriers) : tiles_(tiles), barriers_(barriers) {}

  __device__ void initialize(int reading_warps) const {
    unrolled<2 * kStages>([&](int i) {
      Slot{{barriers_ + i * Slot::kBytes}}.initialize(kGroupThreads, reading_warps);
    });
  }

  __device__ uint32_t tile() const { return tiles_ + turn_ % kStages * kTileBytes; }
  __device__ Slot left() const { return side(0); }
  __device__ Slot right() const { return side(1); }
  __device__ void advance() { ++turn_; }

  /// Gathers tiles first, first + stride and so on of a list.
  __device__ void gather(const LatentProblem& p, const KeyList& list, int first, int stride) {
    const Pages pages(p.layout, list.sequence);
    for (int index = first; index < list.tiles(); index += stride, advance()) {
      const OwnRows rows([&](int row) { return p.key_row(list, pages, index * kTile + row); });
      left().await_room();
      rows.copy<kKeyDim, 0, kLeftPanels>(p.keys, tile());
      left().filled.arrive_after_copies();
      right().await_room();
      rows.copy<kKeyDim, kLeftPanels>(p.keys, tile());
      right().filled.arrive_after_copies();
    }
  }

  /// The dot products of an item's `vectors` with this turn's keys, over `kPanels` panels. The
  /// result has a row a head, or with `kByKey` a row a key.
  template <int kPanels, bool kByKey = false>
  __device__ void dot_products(uint32_t vectors, float (&dots)[kTile / 2]) const {
    const SharedOperand first = SharedOperand::at(kByKey ? tile() : vectors);
    const SharedOperand second = SharedOperand::at(kByKey ? vectors : tile());
    const auto add_step = [&](int step) {
      const int offset = step / kPanelSteps * Panel::kBytes + step % kPanelSteps * 32;
      Wgmma<kTile>::add(dots, first + offset, second + offset, step);
    };
    constexpr int kLeftSteps = kLeftPanels * kPanelSteps;
    left().await_contents();
    begin_products();
    unrolled<kLeftSteps>(add_step);
    right().await_contents();
    begin_products();
    unrolled<kPanels * kPanelSteps - kLeftSteps>([&](int step) { add_step(kLeftSteps + step); });
    commit_products();
    await_products();
    pin<kTile / 2>(dots);
  }

  /// This turn's keys from a panel on, as the right operand of a sum over keys.
  __device__ SharedOperand columns_from(int panel) const {
    return SharedOperand::at(tile() + panel * Panel::kBytes, Panel::kBytes);
  }

 private:
  __device__ Slot side(int index) const {
    return {{barriers_ + (2 * (turn_ % kStages) + index) * Slot::kBytes}, turn_ / kStages};
  }

  uint32_t tiles_;
  uint32_t barriers_;
  uint32_t turn_ = 0;
};

/// Starts copying an item's rows of `matrix`.
template <int kWidth>
__device__ void copy_item(const bf16* matrix, int item, uint32_t to) {
  OwnRows([&](int row) { return item * kTile + row; }).template copy<kWidth>(matrix, to);
}

/// A gathering thread's last act.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ inline float power_of_two(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// Two values rounded to bf16, the first in the low half.
__device__ inline uint32_t round_pair(float low, float high) {
  uint32_t word = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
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
