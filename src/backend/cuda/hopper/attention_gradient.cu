// The first sweep of attention_gradient.cuh.
//
// A block a multiprocessor takes items in turn, with three groups of warps. For each tile, the
// first recomputes the weights while the second makes their gradients, both with a row a key. The
// first combines the two into the records, and each then adds to about half of the queries'
// gradients. The third gathers. There is room for one tile only, so the halves are interleaved:
// the left panels are done with, and can be replaced, while the right ones are still in use.

#include "backend/cuda/hopper/attention_gradient.cuh"

#include "backend/cuda/hopper/attention.h"

namespace nybble::cuda::hopper {
namespace {

constexpr int kThreads = 3 * kGroupThreads;
constexpr int kDots = kTile / 2;
constexpr int64_t kMostRecordBytes = int64_t{528} << 20;
constexpr int64_t kLongestSpan = 4224;

/// The barriers at which the two computing groups meet.
enum Meeting : uint8_t { kDweightsReady = 1, kRecordsReady };

struct Backward {
  const float* log_sum_exp;
  const float* deltas;  ///< [tokens * heads]: output · doutput
  const bf16* doutput;
  bf16* dqueries;
  Records records;

  /// Later tokens see more keys, so they go first.
  __device__ int first_item(const LatentProblem& p) const {
    return records.tokens.end * p.token_items - 1 - static_cast<int>(blockIdx.x);
  }

  __device__ bool holds(const LatentProblem& p, int item) const {
    return item >= records.tokens.begin * p.token_items;
  }
};

/// The block's shared memory, and how far this thread has got in using it.
struct Workspace {
  using Keys = KeyRing<1>;
  static constexpr int kKeysAt = kKeyTileBytes + kValuePanels * Panel::kBytes;
  static constexpr int kRecordsAt = kKeysAt + Keys::kBytes;
  static constexpr int kSlotsAt = kRecordsAt + 2 * Panel::kBytes;
  static constexpr int kBytes = kPanelAlignment + kSlotsAt + Slot::kBytes + Keys::kBarrierBytes;

  uint32_t queries = first_panel();
  uint32_t doutput = queries + kKeyTileBytes;
  Panel weights{queries + kRecordsAt};
  Panel dscores{queries + kRecordsAt + Panel::kBytes};
  Slot item_slot{{queries + kSlotsAt}};
  Keys keys{queries + kKeysAt, queries + kSlotsAt + Slot::kBytes};

  /// Four of a thread's f32 gradients of the weights. They borrow its warp's rows of the records.
  __device__ float4& dweights(int quad) const {
    const Panel& panel = quad < 4 ? weights : dscores;
    return shared_pointer<float4>(
        panel.at(16 * warp_in_group(), 0))[quad % 4 * kWarp + lane_index()];
  }
};

/// A figure for each of the heads that a thread's dot products belong to.
class HeadFigures {
 public:
  __device__ HeadFigures(const float* figures, int item, float factor) {
    const float* own = figures + int64_t{item} * kTile + Square::col(0);
    unrolled<kTile / 8, 2>(
        [&](int i, int odd) { values_[2 * i + odd] = own[8 * i + odd] * factor; });
  }

  __device__ float of_dot(int i) const { return values_[i / 4 * 2 + i % 2]; }

 private:
  float values_[kTile / 4];
};

/// Stores a warp's 16 rows of a record.
__device__ void store_record(const Panel& panel, const float (&values)[kDots]) {
  unrolled<kPanelSteps>([&](int square) {
    const Fragment f = round_square(values + Square::kSize * square);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     quarters_down(panel, 16 * warp_in_group(), 16 * square)),
                 "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
                 : "memory");
  });
}

/// Has the copy engine take a record to device memory.
__device__ void send_record(const Panel& panel, uint8_t* to) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(panel.base), "n"(Panel::kBytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until the records that this thread sent may be overwritten.
__device__ void await_records_sent() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// A group's share of an item's query gradients: two left panels, and two or three right ones.
template <int kGroup>
class QueryGradients {
 public:
  /// Adds the tile's part, and gives up the tile.
  __device__ void add(const Workspace& shared) {
    const SharedOperand dscores = SharedOperand::at(shared.dscores.base);
    pin<kLeftColumns / 2>(left_);
    pin<kRightColumns / 2>(right_);
    begin_products();
    add_side<kLeftColumns>(left_, dscores, shared.keys.columns_from(kLeftPanel));
    add_side<kRightColumns>(right_, dscores, shared.keys.columns_from(kRightPanel));
    await_products<1>();
    shared.keys.release_left();
    await_products();
    pin<kLeftColumns / 2>(left_);
    pin<kRightColumns / 2>(right_);
    await_records_sent();
    shared.keys.release_right();
  }

  __device__ void write(bf16* dqueries, int item) const {
    bf16* rows = dqueries + (int64_t{item} * kTile + 16 * warp_in_group()) * kKeyDim;
    write_rows<kLeftColumns>(left_, rows + kLeftPanel * kTile, kKeyDim);
    write_rows<kRightColumns>(right_, rows + kRightPanel * kTile, kKeyDim);
  }

 private:
  static constexpr int kLeftPanel = 2 * kGroup;
  static constexpr int kRightPanel = kLeftPanels + 2 * kGroup;
  static constexpr int kLeftColumns = 2 * kTile;
  static constexpr int kRightColumns = (2 + kGroup) * kTile;

  template <int kColumns>
  __device__ static void add_side(float* sums, SharedOperand dscores, SharedOperand keys) {
    unrolled<kPanelSteps>([&](int step) {
      Wgmma<kColumns>::template add<true, true>(sums, dscores + step * kStepBytes,
                                                keys + step * kStepBytes);
    });
    commit_products();
  }

  float left_[kLeftColumns / 2] = {};
  float right_[kRightColumns / 2] = {};
};

__device__ void gather(const LatentProblem& p, const Backward& b, Workspace& shared) {
  for (int item = b.first_item(p); b.holds(p, item); item -= gridDim.x, ++shared.item_slot.use) {
    const KeyList list = p.list(item);
    shared.item_slot.await_room();
    copy_item<kKeyDim>(p.queries, item, shared.queries);
    copy_item<kValueDim>(b.doutput, item, shared.doutput);
    shared.item_slot.filled.arrive_after_copies();
    for (int index = 0; index < list.tiles(); ++index) {
      shared.keys.gather(p, list, index);
    }
  }
  finish_copies();
}

__device__ void make_records(const LatentProblem& p, const Backward& b, Workspace& shared) {
  float dots[kDots] = {};
  for (int item = b.first_item(p); b.holds(p, item); item -= gridDim.x, ++shared.item_slot.use) {
    const HeadFigures log2_sums(b.log_sum_exp, item, kLog2E);
    QueryGradients<0> dqueries;
    int keys_left = uniform(p.list(item).length);
    shared.item_slot.await_contents();
    for (; keys_left > 0; keys_left -= kTile, shared.keys.advance()) {
      shared.keys.dot_products<kKeyPanels, true>(shared.queries, dots);
      if (keys_left <= kTile) {
        shared.item_slot.release();
      }
      if (keys_left < kTile) {
        unrolled<kDots>([&](int i) {
          dots[i] = 16 * warp_in_group() + Square::row(i) < keys_left ? dots[i] : -INFINITY;
        });
      }
      unrolled<kDots>([&](int i) {
        dots[i] = power_of_two(fmaf(dots[i], p.scale * kLog2E, -log2_sums.of_dot(i)));
      });

      float dscores[kDots];
      synchronize_some(kDweightsReady, 2 * kGroupThreads);
      unrolled<kDots / 4>([&](int quad) {
        const float4 four = shared.dweights(quad);
        const float dweights[] = {four.x, four.y, four.z, four.w};
        unrolled<4>([&](int i) { dscores[4 * quad + i] = dots[4 * quad + i] * dweights[i]; });
      });
      __syncwarp();
      store_record(shared.dscores, dscores);
      store_record(shared.weights, dots);
      publish_to_async_units();
      synchronize_some(kRecordsReady, 2 * kGroupThreads);
      dqueries.add(shared);
    }
    dqueries.write(b.dqueries, item);
  }
}

__device__ void make_dweights(const LatentProblem& p, const Backward& b, Workspace& shared) {
  const bool first_warp = uniform(warp_in_group()) == 0;
  float dots[kDots] = {};
  for (int item = b.first_item(p); b.holds(p, item); item -= gridDim.x, ++shared.item_slot.use) {
    const HeadFigures deltas(b.deltas, item, p.scale);
    QueryGradients<1> dqueries;
    int64_t offset = b.records.offset(p, item);
    int tiles = uniform(p.list(item).tiles());
    shared.item_slot.await_contents();
    for (; tiles > 0; --tiles, offset += Panel::kBytes, shared.keys.advance()) {
      shared.keys.dot_products<kValuePanels, true>(shared.doutput, dots);
      if (tiles == 1) {
        shared.item_slot.release();
      }
      const auto centred = [&](int i) { return fmaf(dots[i], p.scale, -deltas.of_dot(i)); };
      unrolled<kDots / 4>([&](int quad) {
        const int i = 4 * quad;
        shared.dweights(quad) = {centred(i), centred(i + 1), centred(i + 2), centred(i + 3)};
      });
      synchronize_some(kDweightsReady, 2 * kGroupThreads);
      synchronize_some(kRecordsReady, 2 * kGroupThreads);
      if (first_warp && elected()) {
        send_record(shared.weights, b.records.weights + offset);
        send_record(shared.dscores, b.records.dscores + offset);
      }
      __syncwarp();
      dqueries.add(shared);
    }
    dqueries.write(b.dqueries, item);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    query_gradient_kernel(const __grid_constant__ LatentProblem p,
                          const __grid_constant__ Backward b) {
  Workspace shared;
  if (threadIdx.x == 0) {
    shared.item_slot.initialize(kGroupThreads, 2 * kGroupWarps);
    shared.keys.initialize(2 * kGroupWarps);
  }
  __syncthreads();

  if (const int group = group_index(); group == 0) {
    claim_registers<216>();
    make_records(p, b, shared);
  } else if (group == 1) {
    claim_registers<232>();
    make_dweights(p, b, shared);
  } else {
    keep_registers<56>();
    gather(p, b, shared);
  }
}

/// A warp a row.
void find_deltas(const Device& device, const bf16* output, const bf16* doutput,
                 const Tensor& deltas) {
  float* to = deltas.data<float>();
  for_each(device, deltas.size() * kWarp, [=] __device__(int64_t thread) {
    const int64_t row = thread / kWarp;
    float sum = 0;
    unrolled<kValueDim / kWarp / kPack>([&](int part) {
      const int64_t index = row * kValueDim + (part * kWarp + lane_index()) * kPack;
      const Pack left = load(output + index, kPack);
      const Pack right = load(doutput + index, kPack);
      unrolled<kPack>([&](int i) { sum = fmaf(left[i], right[i], sum); });
    });
    sum = warp_reduce(sum, Plus{});
    if (lane_index() == 0) {
      to[row] = sum;
    }
  });
}

}  // namespace

void attend_gradient(const Device& device, const Attention& attention,
                     const AttentionOutput& output, const Tensor& doutput,
                     const AttentionGradients& gradients) {
  const LatentProblem p(attention);
  const auto tokens = static_cast<int>(attention.queries.rows());
  const int64_t token_bytes = int64_t{p.token_items} * p.most_tiles * Panel::kBytes;
  auto span =
      static_cast<int>(std::clamp<int64_t>(kMostRecordBytes / (2 * token_bytes), 1, kLongestSpan));
  if (span > device.multiprocessors()) {
    span -= span % device.multiprocessors();
  }
  span = std::min(span, tokens);

  const Tensor deltas = device.scratch<float>(output.log_sum_exp.size());
  const Tensor weights = device.scratch<uint8_t>(span * token_bytes);
  const Tensor dscores = device.scratch<uint8_t>(span * token_bytes);
  const Tensor sums = device.scratch<float>(gradients.keys.size());
  Backward b{.log_sum_exp = output.log_sum_exp.data<float>(),
             .deltas = deltas.data<float>(),
             .doutput = activations(doutput),
             .dqueries = activations(gradients.queries),
             .records = {.weights = weights.data<uint8_t>(), .dscores = dscores.data<uint8_t>()}};
  const KeyGradients key_gradients{.doutput = b.doutput,
                                   .sums = sums.data<float>(),
                                   .rounded = activations(gradients.keys),
                                   .longest_sequence = static_cast<int>(attention.layout.max_keys),
                                   .lead = static_cast<int>(attention.keys.rows()) - tokens};
  if (key_gradients.lead > 0) {
    device.zero(sums);
    device.zero(gradients.keys);
  }

  find_deltas(device, activations(output.values), b.doutput, deltas);
  for (int first = 0; first < tokens; first += span) {
    const int count = std::min(span, tokens - first);
    b.records.tokens = {first, first + count};
    const Grid grid{.x = std::min(count * p.token_items, device.multiprocessors()),
                    .threads = kThreads,
                    .shared_bytes = Workspace::kBytes};
    launch(device, query_gradient_kernel, grid, p, b);
    add_key_gradients(device, p, b.records, key_gradients);
  }
}

}  // namespace nybble::cuda::hopper
