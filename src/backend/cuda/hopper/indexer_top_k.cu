// The indexer's exact top-k, with a block a token.
//
// Histograms of a list of ranks fix the cut 11 bits at a time, until it no longer splits a bin.
// Then each thread writes the winners in its run of the list, after those of the threads before.
//
// The list is the token's whole row if that fits in shared memory. A longer row is read once, to
// shortlist the ranks that reach a floor guessed from a sample. If the guess leaves too few or too
// many, the whole row is the list after all, where it lies: the guess affects only the speed.

#include <algorithm>

#include "backend/cuda/hopper/indexer.h"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda::hopper {
namespace {

constexpr int kThreads = 512;
constexpr int kBins = 4 * kThreads;
constexpr int kLongestShortlist = 8192;
constexpr int kSamples = 8 * kThreads;

struct Problem {
  Ranks ranks;
  const int* positions;
  int* selection;
  int top_k;
};

/// Ranks win if their bits from `shift` up exceed `prefix`. So do the first `ties` that equal it.
struct Cut {
  int shift;
  uint32_t prefix;
  int ties;
  bool takes_all_ties;
};

struct Workspace {
  /// A whole row, or a shortlist's ranks and then its positions.
  alignas(16) uint32_t held[2 * kLongestShortlist];
  alignas(16) int histogram[kBins + 1];  ///< zero between uses, but for a last bin for the rest
  int warp_sums[kThreads / kWarp];
  alignas(16) Cut cut;
};

/// Ranks in rising order of position, followed by zeros up to a multiple of four.
struct List {
  const uint32_t* ranks;
  int length;
  const uint32_t* positions = nullptr;  ///< null if they are 0, 1, 2 and so on

  /// Calls body(place, rank) for this thread's run. An odd number of quads in each spreads the
  /// threads over the banks.
  template <typename Body>
  __device__ void for_own(const Body& body) const {
    const int each = pieces(length, 4 * kThreads) | 1;
    const int first = threadIdx.x * each;
    const int end = min(first + each, pieces(length, 4));
#pragma unroll 2
    for (int i = first; i < end; ++i) {
      const uint4 quad = reinterpret_cast<const uint4*>(ranks)[i];
      const uint32_t four[] = {quad.x, quad.y, quad.z, quad.w};
      unrolled<4>([&](int j) { body(4 * i + j, four[j]); });
    }
  }
};

struct Sums {
  int earlier;  ///< over the threads before this one
  int total;
};

__device__ Sums sum_over_threads(int value, Workspace& shared) {
  const int lane = lane_index();
  const int in_warp = sum_of_earlier_lanes(value);
  if (lane == kWarp - 1) {
    shared.warp_sums[warp_index()] = in_warp + value;
  }
  __syncthreads();
  const int of_warp = lane < kThreads / kWarp ? shared.warp_sums[lane] : 0;
  __syncthreads();
  const int earlier_warps = __reduce_add_sync(kAllLanes, lane < warp_index() ? of_warp : 0);
  const int total = __reduce_add_sync(kAllLanes, of_warp);
  return {earlier_warps + in_warp, total};
}

/// Fixes up to 11 more bits of a cut. Each thread reads four bins, from the top down.
__device__ Cut narrow(const List& list, const Cut& wide, Workspace& shared) {
  const int shift = max(wide.shift - 11, 0);
  const uint32_t first_bin = wide.prefix << (wide.shift - shift);
  const uint32_t bins = 1U << (wide.shift - shift);
  list.for_own([&](int, uint32_t rank) {
    const uint32_t bin = (rank >> shift) - first_bin;
    atomicAdd(&shared.histogram[bin < bins ? bin : kBins], 1);
  });
  __syncthreads();

  const int top = kBins - 1 - 4 * threadIdx.x;
  auto& own = reinterpret_cast<int4&>(shared.histogram[top - 3]);
  const int counts[] = {own.w, own.z, own.y, own.x};
  own = {};
  int above = sum_over_threads(counts[0] + counts[1] + counts[2] + counts[3], shared).earlier;
  unrolled<4>([&](int i) {
    if (above < wide.ties && wide.ties <= above + counts[i]) {
      shared.cut = {shift, first_bin + top - i, wide.ties - above, wide.ties == above + counts[i]};
    }
    above += counts[i];
  });
  __syncthreads();
  return shared.cut;
}

/// The cut that leaves `count` winners, fixed down to `last_shift` at most.
__device__ Cut find_cut(const List& list, int count, int last_shift, Workspace& shared) {
  Cut cut{32, 0, count, false};
#pragma unroll 1
  while (cut.shift > last_shift && !cut.takes_all_ties) {
    cut = narrow(list, cut, shared);
  }
  return cut;
}

/// A rank that so many of the row's reach as would fill about half of a shortlist.
__device__ uint32_t guess_floor(const List& row, Workspace& shared) {
  unrolled<kSamples / 4 / kThreads>([&](int i) {
    const int quad = i * kThreads + threadIdx.x;
    const auto from = static_cast<int>(int64_t{quad} * (row.length / 4) / (kSamples / 4));
    copy_async<16>(shared_address(shared.held + 4 * quad), row.ranks + 4 * from, true);
  });
  commit_copies();
  await_copies();
  const int count =
      max(static_cast<int>(int64_t{kSamples} * kLongestShortlist / 2 / row.length), 1);
  const Cut cut = find_cut({shared.held, kSamples}, count, 10, shared);
  return cut.prefix << cut.shift;
}

/// Sets a bit in `marks` for each of the ranks that reaches the floor, up to a multiple of 32.
__device__ void mark(const uint32_t* ranks, int count, uint32_t floor, uint8_t* marks) {
  constexpr int kAtOnce = 4;
  const auto* quads = reinterpret_cast<const uint4*>(ranks);
  const int bytes = 4 * pieces(count, 32);
  for (int first = threadIdx.x; first < bytes; first += kAtOnce * kThreads) {
    uint4 loaded[kAtOnce][2];
    unrolled<kAtOnce, 2>([&](int i, int half) {
      loaded[i][half] = quads[2 * min(first + i * kThreads, bytes - 1) + half];
    });
    unrolled<kAtOnce>([&](int i) {
      const auto nibble = [&](const uint4& quad) {
        return (quad.x >= floor ? 1 : 0) | (quad.y >= floor ? 2 : 0) | (quad.z >= floor ? 4 : 0) |
               (quad.w >= floor ? 8 : 0);
      };
      const int byte = nibble(loaded[i][0]) | nibble(loaded[i][1]) << 4;
      if (first + i * kThreads < bytes) {
        marks[first + i * kThreads] = byte;
      }
    });
  }
}

/// Lists the positions whose ranks reach the floor, as far as there is room, and counts them all.
__device__ int find_positions(const List& row, uint32_t floor, Workspace& shared) {
  constexpr int kMostMarks = 32 * kLongestShortlist;
  uint32_t* marks = shared.held;
  uint32_t* positions = shared.held + kLongestShortlist;
  int found = 0;
  for (int begin = 0; begin < row.length; begin += kMostMarks) {
    const int count = min(row.length - begin, kMostMarks);
    mark(row.ranks + begin, count, floor, reinterpret_cast<uint8_t*>(marks));
    __syncthreads();
    const int each = pieces(count, 32 * kThreads) | 1;
    const int first = threadIdx.x * each;
    const int end = min(first + each, pieces(count, 32));
    int own = 0;
#pragma unroll 1
    for (int word = first; word < end; ++word) {
      own += __popc(marks[word]);
    }
    const Sums sums = sum_over_threads(own, shared);
    int place = found + sums.earlier;
    found += sums.total;
    for (int word = first; word < end && found <= kLongestShortlist; ++word) {
      for (uint32_t bits = marks[word]; bits != 0; bits &= bits - 1) {
        positions[place++] = begin + 32 * word + __ffs(bits) - 1;
      }
    }
    __syncthreads();
  }
  return found;
}

/// A list that holds the row's top k.
__device__ List shortlist(const List& row, int top_k, Workspace& shared) {
  if (row.length <= 2 * kLongestShortlist) {
    for (int i = 4 * threadIdx.x; i < row.length; i += 4 * kThreads) {
      copy_async<16>(shared_address(shared.held + i), row.ranks + i, true);
    }
    commit_copies();
    await_copies();
    return {shared.held, row.length};
  }

  const int found = find_positions(row, guess_floor(row, shared), shared);
  if (found < top_k || found > kLongestShortlist) {
    return row;
  }
  const uint32_t* positions = shared.held + kLongestShortlist;
  for (int i = threadIdx.x; i < 4 * pieces(found, 4); i += kThreads) {
    copy_async<4>(shared_address(shared.held + i), row.ranks + (i < found ? positions[i] : 0),
                  i < found);
  }
  commit_copies();
  await_copies();
  return {shared.held, found, positions};
}

__device__ void write_winners(const List& list, const Cut& cut, int* selection, Workspace& shared) {
  int above = 0;
  int ties = 0;
  list.for_own([&](int, uint32_t rank) {
    above += rank >> cut.shift > cut.prefix ? 1 : 0;
    ties += rank >> cut.shift == cut.prefix ? 1 : 0;
  });
  const int earlier_ties = sum_over_threads(ties, shared).earlier;
  int next = sum_over_threads(above, shared).earlier + min(earlier_ties, cut.ties);
  int ties_left = cut.ties - earlier_ties;
  list.for_own([&](int place, uint32_t rank) {
    const bool tie = rank >> cut.shift == cut.prefix;
    const bool wins = rank >> cut.shift > cut.prefix || (tie && ties_left > 0);
    const int position = list.positions != nullptr ? list.positions[place] : place;
    if (wins) {
      selection[next] = position;
    }
    next += wins ? 1 : 0;
    ties_left -= tie ? 1 : 0;
  });
}

__global__ void __launch_bounds__(kThreads, 2) top_k_kernel(const Problem p) {
  Workspace& shared = *shared_pointer<Workspace>(dynamic_shared());
  reinterpret_cast<int4*>(shared.histogram)[threadIdx.x] = {};
  await_inputs_briefly();

  // Later tokens see more keys, so they start first.
  const int index = p.ranks.tokens - 1 - blockIdx.x;
  const int token = p.ranks.first_token + index;
  const List row{p.ranks.rows + int64_t{index} * p.ranks.pitch, p.positions[token] + 1};
  int* selection = p.selection + int64_t{token} * p.top_k;
  if (row.length <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += kThreads) {
      selection[i] = i < row.length ? i : -1;
    }
    return;
  }
  const List list = shortlist(row, p.top_k, shared);
  write_winners(list, find_cut(list, p.top_k, 0, shared), selection, shared);
}

}  // namespace

void list_best(const Device& device, const Ranks& ranks, const KeyLayout& layout,
               const Tensor& selection) {
  const Grid grid{.x = ranks.tokens,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Workspace),
                  .starts_early = true};
  launch(device, top_k_kernel, grid,
         Problem{ranks, layout.positions.data<int>(), selection.data<int>(),
                 static_cast<int>(selection.cols())});
}

}  // namespace nybble::cuda::hopper
