// Kernels that work along rows. A sum over a row keeps one partial sum a lane, by column, so it
// depends on the row alone.

#include "backend/cpu/vector/math.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// y = function(x, row, col, lanes), for each vector of x.
template <typename Function>
NYBBLE_INLINE void map_rows(Extent extent, const Rows& x, const Rows& y, const Function& function) {
  with_type(x, [&](const Rows& source) {
    with_type(y, [&](const Rows& target) {
      for (int64_t row = 0; row < extent.rows; ++row) {
        const Row from(source, row);
        const Row to(target, row);
        for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
          to.store(col, lanes, function(from.load(col, lanes), row, col, lanes));
        });
      }
    });
  });
}

[[gnu::flatten]] void convert(Extent extent, const Rows& x, const Rows& y) {
  map_rows(extent, x, y, [](Vec value, auto... /*place*/) { return value; });
}

[[gnu::flatten]] void scale_add(Extent extent, float scale, const Rows& x, const Rows& addend,
                                const Rows& y) {
  if (addend.data == nullptr) {
    map_rows(extent, x, y, [&](Vec value, auto... /*place*/) { return value * scale; });
    return;
  }
  with_type(addend, [&](const Rows& other) {
    map_rows(extent, x, y, [&](Vec value, int64_t row, int64_t col, int64_t lanes) {
      return mul_add(value, splat(scale), Row(other, row).load(col, lanes));
    });
  });
}

NYBBLE_INLINE float dot_row(Row a, Row b, int64_t cols) {
  Vec sums = {};
  for_lanes(cols, [&](int64_t col, int64_t lanes) {
    sums = mul_add(a.load(col, lanes), b.load(col, lanes), sums);
  });
  return sum(sums);
}

void dot(Extent extent, const Rows& a, const Rows& b, float* dots) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    dots[row] = dot_row(Row(a, row), Row(b, row), extent.cols);
  }
}

void combine(Extent extent, const Rows& x, const int32_t* rows, const float* gates, const Rows& y) {
  const Rows from = x;
  const Row to(y);
  for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
    Vec sums = {};
    for (int64_t k = 0; k < extent.rows; ++k) {
      const float gate = gates == nullptr ? 1 : gates[k];
      sums = mul_add(splat(gate), Row(from, rows[k]).load(col, lanes), sums);
    }
    to.store(col, lanes, sums);
  });
}

NYBBLE_INLINE float inverse_rms(float squares, int64_t cols, float epsilon) {
  return 1 / __builtin_sqrtf(squares / static_cast<float>(cols) + epsilon);
}

void rms_norm(Extent extent, const Rows& x, const Norm& norm, const Rows& y) {
  const float* gain = norm.gain;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row from(x, row);
    const Row to(y, row);
    const float scale = inverse_rms(dot_row(from, from, extent.cols), extent.cols, norm.epsilon);
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
      to.store(col, lanes, from.load(col, lanes) * scale * load_f32(gain + col, lanes));
    });
  }
}

void rms_norm_gradient(Extent extent, const Rows& x, const Norm& norm, const Rows& dy,
                       const Rows& dx, float* dgain) {
  const float* gain = norm.gain;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row input(x, row);
    const Row upstream(dy, row);
    const Row to(dx, row);
    Vec squares = {};
    Vec overlaps = {};
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
      const Vec value = input.load(col, lanes);
      squares = mul_add(value, value, squares);
      overlaps = mul_add(value, upstream.load(col, lanes) * load_f32(gain + col, lanes), overlaps);
    });
    const float scale = inverse_rms(sum(squares), extent.cols, norm.epsilon);
    const float along = sum(overlaps) * scale / static_cast<float>(extent.cols);
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
      const Vec unit = input.load(col, lanes) * scale;
      const Vec gradient = upstream.load(col, lanes);
      const Vec dunit = gradient * load_f32(gain + col, lanes);
      to.store(col, lanes, mul_add(unit, splat(-along), dunit) * scale);
      if (dgain != nullptr) {
        store_f32(dgain + col, mul_add(gradient, unit, load_f32(dgain + col, lanes)), lanes);
      }
    });
  }
}

void layer_norm(Extent extent, const Rows& x, const Norm& norm, const Rows& y) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row from(x, row);
    const Row to(y, row);
    Vec sums = {};
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) { sums += from.load(col, lanes); });
    const float mean = sum(sums) / static_cast<float>(extent.cols);
    Vec squares = {};
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
      const Vec centred = keep(from.load(col, lanes) - mean, lanes);
      squares = mul_add(centred, centred, squares);
    });
    const float scale = inverse_rms(sum(squares), extent.cols, norm.epsilon);
    for_lanes(extent.cols, [&](int64_t col, int64_t lanes) {
      const Vec unit = (from.load(col, lanes) - mean) * scale;
      const Vec bias = load_f32(norm.bias + col, lanes);
      to.store(col, lanes, mul_add(unit, load_f32(norm.gain + col, lanes), bias));
    });
  }
}

NYBBLE_INLINE Vec sigmoid(Vec x) {
  return 1.0F / (1.0F + exp(-x));
}

void swiglu(int64_t count, const Rows& gate, const Rows& up, const Rows& y) {
  const Row gates(gate);
  const Row ups(up);
  const Row to(y);
  for_lanes(count, [&](int64_t i, int64_t lanes) {
    const Vec value = gates.load(i, lanes);
    to.store(i, lanes, value * sigmoid(value) * ups.load(i, lanes));
  });
}

void swiglu_gradient(int64_t count, const Rows& gate, const Rows& up, const Rows& dy,
                     const Rows& dgate, const Rows& dup) {
  const Row gates(gate);
  const Row ups(up);
  const Row upstream(dy);
  const Row dgates(dgate);
  const Row dups(dup);
  for_lanes(count, [&](int64_t i, int64_t lanes) {
    const Vec value = gates.load(i, lanes);
    const Vec open = sigmoid(value);
    const Vec passed = upstream.load(i, lanes) * open;
    dgates.store(i, lanes, passed * ups.load(i, lanes) * mul_add(value, 1.0F - open, splat(1)));
    dups.store(i, lanes, passed * value);
  });
}

NYBBLE_INLINE void rotate_halves(Row x, const float* angles, const Turn& turn, int64_t cols,
                                 Row y) {
  for_lanes(turn.half, [&](int64_t pair, int64_t lanes) {
    const Vec cosine = load_f32(angles + pair, lanes);
    const Vec sine = load_f32(angles + turn.half + pair, lanes) * (turn.inverse ? -1.0F : 1.0F);
    for (int64_t col = turn.offset + pair; col < cols; col += turn.head_dim) {
      const Vec first = x.load(col, lanes);
      const Vec second = x.load(col + turn.half, lanes);
      y.store(col, lanes, mul_add(first, cosine, -(second * sine)));
      y.store(col + turn.half, lanes, mul_add(second, cosine, first * sine));
    }
  });
}

/// Half a vector of floats, each twice.
NYBBLE_INLINE Vec load_doubled(const float* from, int64_t lanes) {
  using HalfWords = uint32_t __attribute__((vector_size(2 * kLanes)));
  const auto words =
      lanes == kLanes ? read<HalfWords>(from) : read_bytes<HalfWords>(from, 2 * lanes);
  const Pairs low = __builtin_convertvector(words, Pairs);
  return as<Vec>(low | (low << 32));
}

NYBBLE_INLINE void rotate_neighbours(Row x, const float* angles, const Turn& turn, int64_t cols,
                                     Row y) {
  const float direction = turn.inverse ? -1 : 1;
  const Vec signs = (lane_numbers() & 1) == 0 ? splat(-direction) : splat(direction);
  for_lanes(2 * turn.half, [&](int64_t first, int64_t lanes) {
    const Vec cosine = load_doubled(angles + first / 2, lanes);
    const Vec sine = load_doubled(angles + turn.half + first / 2, lanes) * signs;
    for (int64_t col = turn.offset + first; col < cols; col += turn.head_dim) {
      const Vec value = x.load(col, lanes);
      const Vec partner = as<Vec>((as<Pairs>(value) << 32) | (as<Pairs>(value) >> 32));
      y.store(col, lanes, mul_add(value, cosine, partner * sine));
    }
  });
}

void rotate(Extent extent, const Rows& x, const Turn& turn, const Rows& y) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* angles = turn.angles + row * 2 * turn.half;
    if (turn.interleaved) {
      rotate_neighbours(Row(x, row), angles, turn, extent.cols, Row(y, row));
    } else {
      rotate_halves(Row(x, row), angles, turn, extent.cols, Row(y, row));
    }
  }
}

void adamw(int64_t count, const AdamStep& step) {
  for_lanes(count, [step](int64_t i, int64_t lanes) {
    const Vec gradient = load_f32(step.gradient + i, lanes) * step.gradient_scale;
    const Vec mean =
        mul_add(load_f32(step.mean + i, lanes), splat(step.beta1), gradient * (1 - step.beta1));
    const Vec variance = mul_add(load_f32(step.variance + i, lanes), splat(step.beta2),
                                 gradient * gradient * (1 - step.beta2));
    const Vec direction = mean / (root(variance) / step.root_correction + step.epsilon);
    const Vec decayed = load_f32(step.master + i, lanes) * step.decay;
    store_f32(step.mean + i, mean, lanes);
    store_f32(step.variance + i, variance, lanes);
    store_f32(step.master + i, mul_add(direction, splat(-step.step_size), decayed), lanes);
  });
}

}  // namespace

constinit const RowKernels kRows = {
    .convert = convert,
    .scale_add = scale_add,
    .dot = dot,
    .combine = combine,
    .rms_norm = rms_norm,
    .rms_norm_gradient = rms_norm_gradient,
    .layer_norm = layer_norm,
    .swiglu = swiglu,
    .swiglu_gradient = swiglu_gradient,
    .rotate = rotate,
    .adamw = adamw,
};

}  // namespace nybble::cpu::NYBBLE_ISA
