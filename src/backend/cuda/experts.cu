// Sorting tokens' choices by expert, and summing the experts' outputs back into tokens.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/whole_packs.cuh"

namespace nybble::cuda {
namespace {

/// A block an expert. It counts the choices of lower experts to find its first row; then each warp
/// numbers the expert's choices in its share of the list, after those of the warps before it.
__global__ void sort_kernel(const int* choices, int count, int top_k, int* offsets, int* tokens,
                            int* rows) {
  await_inputs_briefly();
  const int expert = blockIdx.x;
  const Range share = share_of_warp({0, count}, warp_index());
  int lower = 0;
  int own = 0;
  for (int i = share.begin + lane_index(); i < share.end; i += kWarp) {
    lower += choices[i] < expert ? 1 : 0;
    own += choices[i] == expert ? 1 : 0;
  }
  lower = block_sum(lower);
  if (threadIdx.x == 0) {
    offsets[expert] = lower;
  }

  int next = lower + sum_of_earlier_warps(own);
  for (int first = share.begin; first < share.end; first += kWarp) {
    const int i = first + lane_index();
    const bool chosen = i < share.end && choices[i] == expert;
    const unsigned votes = __ballot_sync(kAllLanes, chosen);
    if (chosen) {
      const int row = next + earlier_votes(votes);
      rows[i] = row;
      tokens[row] = i / top_k;
    }
    next += __popc(votes);
  }
}

struct Mixture {
  const bf16* x;
  const int* rows;
  const float* gates;  ///< or null
  int top_k;
  int cols;

  Mixture(const Tensor& outputs, const Tensor& choice_rows, const Tensor& choice_gates,
          int64_t width)
      : x(activations(outputs)),
        rows(choice_rows.data<int>()),
        gates(choice_gates.data<float>()),
        top_k(static_cast<int>(choice_rows.cols())),
        cols(static_cast<int>(width)) {}

  __device__ float gate(int64_t choice) const { return gates != nullptr ? gates[choice] : 1; }
  __device__ int64_t start(int64_t choice) const { return int64_t{rows[choice]} * cols; }

  /// A pack of a token's weighted sum. The loads of several choices are in flight together.
  template <bool kWhole>
  __device__ Pack sum(const Place& at) const {
    constexpr int kAtOnce = 8;
    Pack total{};
    for (int first = 0; first < top_k; first += kAtOnce) {
      int64_t starts[kAtOnce];
      float weights[kAtOnce];
      unrolled<kAtOnce>([&](int k) {
        const int64_t choice = at.row * top_k + min(first + k, top_k - 1);
        starts[k] = start(choice);
        weights[k] = gate(choice);
      });
      RawPack<bf16> outputs[kAtOnce];
      unrolled<kAtOnce>(
          [&](int k) { outputs[k] = Packs<kWhole>::load(x + starts[k] + at.col, at.count); });
      unrolled<kAtOnce>([&](int k) {
        if (first + k < top_k) {
          const Pack output = widen_pack(outputs[k]);
          total = make_pack([&](int i) { return fmaf(weights[k], output[i], total[i]); });
        }
      });
    }
    return total;
  }
};

template <bool kWhole>
void combine_packs(const Device& device, const Mixture& mixture, const Addends& addends,
                   const Tensor& y) {
  const bf16* firsts = activations(addends.first);
  const bf16* seconds = activations(addends.second);
  bf16* out = activations(y);
  for_each_pack(device, y.shape(), [=] __device__(Place at) {
    // An absent addend loads something that is surely there, so that nothing branches.
    const auto fetch = [&](const bf16* addend) {
      return Packs<kWhole>::load(addend != nullptr ? addend + at.index : mixture.x + at.col,
                                 at.count);
    };
    const RawPack<bf16> first = fetch(firsts);
    const RawPack<bf16> second = fetch(seconds);
    RawPack<bf16> sum = narrow_pack<bf16>(mixture.sum<kWhole>(at));
    if (firsts != nullptr) {
      sum = narrow_pack<bf16>(widen_pack(sum) + widen_pack(first));
    }
    if (seconds != nullptr) {
      sum = narrow_pack<bf16>(widen_pack(sum) + widen_pack(second));
    }
    Packs<kWhole>::store(out + at.index, at.count, sum);
  });
}

/// A block a choice.
__global__ void combine_gradient_kernel(const Mixture m, const bf16* dy, bf16* dx, float* dgates) {
  const int64_t choice = blockIdx.x;
  const float gate = m.gate(choice);
  const int64_t start = m.start(choice);
  float dot = 0;
  for_own_packs(m.cols, [&](int col, int count) {
    const Pack gradient = load(dy + choice / m.top_k * m.cols + col, count);
    if (dgates != nullptr) {
      const Pack output = load(m.x + start + col, count);
      unrolled<kPack>([&](int i) { dot = fmaf(gradient[i], output[i], dot); });
    }
    store(dx + start + col, count, make_pack([&](int i) { return gate * gradient[i]; }));
  });
  dot = block_sum(dot);
  if (dgates != nullptr && threadIdx.x == 0) {
    dgates[choice] = dot;
  }
}

}  // namespace

void sort_by_expert(const Device& device, const Tensor& experts, const ExpertOrder& order) {
  // One block past the last expert writes the final offset.
  const Grid grid{.x = order.offsets.size(),
                  .threads = experts.size() > 4096 ? 1024 : 128,
                  .starts_early = true};
  launch(device, sort_kernel, grid, experts.data<int>(), static_cast<int>(experts.size()),
         static_cast<int>(experts.cols()), order.offsets.data<int>(), order.tokens.data<int>(),
         order.rows.data<int>());
  device.note_sort(order.offsets.data<int>());
}

void combine(const Device& device, const Tensor& x, const Tensor& rows, const Tensor& gates,
             const Tensor& y) {
  combine_and_add(device, x, rows, gates, {}, y);
}

void combine_and_add(const Device& device, const Tensor& x, const Tensor& rows, const Tensor& gates,
                     const Addends& addends, const Tensor& y) {
  const Mixture mixture(x, rows, gates, y.cols());
  if (have_whole_packs({x, addends.first, addends.second, y})) {
    combine_packs<true>(device, mixture, addends, y);
  } else {
    combine_packs<false>(device, mixture, addends, y);
  }
}

void combine_gradient(const Device& device, const Tensor& x, const Tensor& rows,
                      const Tensor& gates, const Tensor& dy, const Tensor& dx,
                      const Tensor& dgates) {
  launch(device, combine_gradient_kernel, block_a_row({rows.size(), dy.cols()}),
         Mixture(x, rows, gates, dy.cols()), activations(dy), activations(dx),
         dgates.data<float>());
}

}  // namespace nybble::cuda
