// Kernels on one row of f32 scores: the parts of softmax and of its gradient.

#include "backend/cpu/vector/math.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// Long sums are made in runs of this many terms, so that a vocabulary's many small terms are not
/// rounded away against its few large ones.
constexpr int64_t kRun = 1024;
/// Stands in for the logarithm of a probability of zero, whose products must be zero and not NaN.
constexpr float kLeastLog = -1000;

NYBBLE_INLINE float largest_lane(Vec x) {
  float top = x[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    top = x[lane] > top ? x[lane] : top;
  }
  return top;
}

float largest(const float* x, int64_t count) {
  Vec tops = splat(-kInfinity);
  for_lanes(count, [&](int64_t i, int64_t lanes) {
    tops = larger(keep(load_f32(x + i, lanes), lanes, -kInfinity), tops);
  });
  return largest_lane(tops);
}

float exponentiate(const float* x, int64_t count, float top, float scale, float* y) {
  float mass = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec masses = {};
    for_lanes(least(kRun, count - first), [&](int64_t i, int64_t lanes) {
      const Vec weight = keep(exp((load_f32(x + first + i, lanes) - top) * scale), lanes);
      store_f32(y + first + i, weight, lanes);
      masses += weight;
    });
    mass += sum(masses);
  }
  return mass;
}

void exponentiate_rows(Extent extent, float* scores, int64_t stride, float scale, float* tops,
                       float* masses) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    Vec top = splat(-kInfinity);
    for_lanes(extent.cols, [&](int64_t i, int64_t lanes) {
      top = larger(keep(load_f32(scores + row * stride + i), lanes, -kInfinity), top);
    });
    tops[row] = largest_lane(top);
  }
  for (int64_t row = 0; row < extent.rows; ++row, scores += stride) {
    const float top = tops[row];
    Vec mass = {};
    for_lanes(extent.cols, [&](int64_t i, int64_t lanes) {
      const Vec weight = keep(exp((keep(load_f32(scores + i), lanes) - top) * scale), lanes);
      store_f32(scores + i, weight);
      mass += weight;
    });
    masses[row] = sum(mass);
  }
}

/// Bisects the floats, numbered in order, and counts with no branch on the data.
float kth_edge(const float* x, int64_t count, int64_t k) {
  const auto numbered = [](int64_t number) {
    return as<float>(static_cast<uint32_t>(number < 0 ? 0x80000000 - number : number));
  };
  const int64_t whole = count / kLanes * kLanes;
  const Vec rest = keep(load_f32(x + whole, count - whole), count - whole, -kInfinity);
  int64_t low = -0x7F800000;  // minus infinity, which all reach
  int64_t high = 0x7F800001;
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    const float edge = numbered(middle);
    Ints minus_counts = rest >= edge;
    for (int64_t i = 0; i < whole; i += kLanes) {
      minus_counts += load_f32(x + i) >= edge;
    }
    int64_t reached = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      reached -= minus_counts[lane];
    }
    if (reached == k) {
      return edge;
    }
    low = reached > k ? middle : low;
    high = reached > k ? high : middle;
  }
  return numbered(low);
}

Moments moments(const float* x, int64_t count, float top, float scale) {
  double mass = 0;
  double weighted = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec masses = {};
    Vec products = {};
    for_lanes(least(kRun, count - first), [&](int64_t i, int64_t lanes) {
      const Vec z = larger(splat(kLeastLog), (load_f32(x + first + i, lanes) - top) * scale);
      const Vec weight = keep(exp(z), lanes);
      masses += weight;
      products = mul_add(weight, z, products);
    });
    mass += sum(masses);
    weighted += sum(products);
  }
  return {static_cast<float>(mass), static_cast<float>(weighted)};
}

void score_gradient(const float* logits, int64_t count, const ScoreGradient& row,
                    const Rows& dlogits) {
  const float scale = 1 / row.temperature;
  const Row to(dlogits);
  for_lanes(count, [&, row](int64_t i, int64_t lanes) {
    const Vec scaled = load_f32(logits + i, lanes) * scale;
    const Vec logprob = larger(splat(kLeastLog), scaled - row.log_sum_exp);
    const Vec pull = mul_add(logprob + row.entropy, splat(row.dentropy), splat(row.dlogprob));
    const Ints chosen = lane_numbers() == static_cast<int32_t>(row.token - i);
    const Vec push = chosen ? splat(row.dlogprob) : Vec{};
    to.store(i, lanes, (push - exp(logprob) * pull) * scale);
  });
}

void softmax_gradient(float* scores, float* gradients, int64_t count, const SoftmaxGradient& row) {
  const auto [visible, scale, log_sum_exp, delta] = row;
  int64_t i = 0;
  for (; i < least(count, visible); i += kLanes) {
    const Vec probability = exp(load_f32(scores + i) * scale - log_sum_exp);
    const Vec gradient = probability * (load_f32(gradients + i) - delta) * scale;
    store_f32(scores + i, keep(probability, visible - i));
    store_f32(gradients + i, keep(gradient, visible - i));
  }
  for (; i < count; i += kLanes) {
    store_f32(scores + i, Vec{});
    store_f32(gradients + i, Vec{});
  }
}

void sum_rectified(Extent extent, const float* scores, int64_t stride, const float* weights,
                   float* sums) {
  for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
    Vec total = {};
    for (int64_t row = 0; row < extent.rows; ++row) {
      const Vec rectified = larger(load_f32(scores + row * stride + col, lanes), Vec{});
      total = mul_add(splat(weights[row]), rectified, total);
    }
    store_f32(sums + col, total, lanes);
  });
}

}  // namespace

constinit const SoftmaxKernels kSoftmax = {
    .largest = largest,
    .exponentiate = exponentiate,
    .exponentiate_rows = exponentiate_rows,
    .kth_edge = kth_edge,
    .moments = moments,
    .score_gradient = score_gradient,
    .softmax_gradient = softmax_gradient,
    .sum_rectified = sum_rectified,
};

}  // namespace nybble::cpu::NYBBLE_ISA
