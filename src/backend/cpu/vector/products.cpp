// Matrix products. Lanes run along the output's columns, so each output is one chain of
// multiply-adds whatever the tiling, and short contractions need no sums across lanes. A weight
// whose rows are those columns is transposed in registers, 16 bytes of each row at a time.

#include "backend/cpu/vector/math.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

constexpr int64_t kPanel = 2 * kLanes;
constexpr int kTileRows = kLanes == 16 ? 12 : 6;

template <int kHeight, int kVectors>
void multiply_tile(const Multiplication& work, int64_t row, int64_t col) {
  const int64_t a_row = work.a_row;
  const int64_t a_step = work.a_step;
  const int64_t b_step = work.b_step;
  const int64_t c_row = work.c_row;
  const float* a = work.a + row * a_row;
  const float* b = work.b + col;
  float* c = work.c + row * c_row + col;

  Vec sums[kHeight][kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = work.resume ? load_f32(c + i * c_row + j * kLanes) : Vec{};
    }
  }
  int64_t left = work.depth;
  do {
    Vec columns[kVectors];
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) {
      columns[j] = load_f32(b + j * kLanes);
    }
#pragma GCC unroll 12
    for (int i = 0; i < kHeight; ++i) {
      const Vec factor = splat(a[i * a_row]);
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = mul_add(factor, columns[j], sums[i][j]);
      }
    }
    a += a_step;
    b += b_step;
  } while (--left > 0);
#pragma GCC unroll 12
  for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) {
      store_f32(c + i * c_row + j * kLanes, sums[i][j]);
    }
  }
}

/// Covers the rows from `row` with tiles of kHeight, and what is left with lower ones.
template <int kHeight, int kVectors>
void multiply_rows(const Multiplication& work, int64_t row, int64_t col) {
  for (; row + kHeight <= work.rows; row += kHeight) {
    multiply_tile<kHeight, kVectors>(work, row, col);
  }
  if constexpr (kHeight > 1) {
    constexpr int kLower = kHeight > 6 ? kHeight - 4 : kHeight - 1;
    if (row < work.rows) {
      multiply_rows<kLower, kVectors>(work, row, col);
    }
  }
}

void multiply(const Multiplication& work) {
  int64_t col = 0;
  for (; col + kLanes < work.cols; col += kPanel) {
    multiply_rows<kTileRows, 2>(work, 0, col);
  }
  if (col < work.cols) {
    multiply_rows<kTileRows, 1>(work, 0, col);
  }
}

/// The E4M3 in each lane's lowest byte.
NYBBLE_INLINE Vec from_e4m3(Words words) {
  const Words bits = words & 0x7FU;
  const Vec normal = as<Vec>((bits << 20) + (120U << 23));
  const Vec subnormal = __builtin_convertvector(as<Ints>(bits), Vec) * 0x1p-9F;
  const Words magnitude = as<Words>(as<Ints>(bits) < 8 ? subnormal : normal);
  return as<Vec>(magnitude | as<Words>(bits == 0x7FU) | ((words & 0x80U) << 24));
}

void decode_nvfp4_row(const std::byte* codes, const std::byte* scales, int64_t cols, float* out) {
  for_lanes(cols / kNvfp4Block, [&](int64_t first, int64_t blocks) {
    Words bytes = {};
    for (int64_t i = 0; i < blocks; ++i) {
      bytes[i] = static_cast<uint32_t>(scales[first + i]);
    }
    const Vec values = from_e4m3(bytes);
    for (int64_t i = 0; i < blocks; ++i) {
      for (int64_t lane = 0; lane < kNvfp4Block; lane += kLanes) {
        const int64_t col = (first + i) * kNvfp4Block + lane;
        store_f32(out + col, read_codes(codes + col / 2) * values[i]);
      }
    }
  });
}

void decode(const Matrix& w, float* out, int64_t stride) {
  for (int64_t row = 0; row < w.rows; ++row, out += stride) {
    const std::byte* from = w.data + row * w.stride;
    switch (w.encoding) {
      case Encoding::f32:
        for_lanes(w.cols, [&](int64_t col, int64_t lanes) {
          store_f32(out + col, load_f32(from + 4 * col, lanes));
        });
        break;
      case Encoding::f16:
        for_lanes(w.cols, [&](int64_t col, int64_t lanes) {
          store_f32(out + col, from_f16(load_halves(from + 2 * col, lanes)));
        });
        break;
      case Encoding::bf16:
        for_lanes(w.cols, [&](int64_t col, int64_t lanes) {
          store_f32(out + col, as<Vec>(load_halves(from + 2 * col, lanes) << 16));
        });
        break;
      case Encoding::nvfp4:
        decode_nvfp4_row(from, w.scales + row * w.scale_stride, w.cols, out);
        break;
    }
  }
}

/// Sixteen bytes of each row of a panel: one Quad for each of its two vectors.
struct Slab {
  Quad low;
  Quad high;
};

NYBBLE_INLINE Slab read_slab(const std::byte* from, int64_t stride) {
  return {read_quad(from, stride), read_quad(from + kLanes * stride, stride)};
}

/// At a matrix's edge: reads no more than `rows` rows of `bytes`, and gives zero for the rest.
Slab read_edge(const std::byte* from, int64_t stride, int64_t rows, int64_t bytes) {
  std::byte staged[kPanel][16] = {};
  for (int64_t row = 0; row < rows; ++row, from += stride) {
    if (bytes >= 16) {
      std::memcpy(staged[row], from, 16);
      continue;
    }
    int64_t done = 0;
    for (; done + 4 <= bytes; done += 4) {
      std::memcpy(staged[row] + done, from + done, 4);
    }
    for (; done < bytes; ++done) {
      staged[row][done] = from[done];
    }
  }
  return read_slab(staged[0], 16);
}

/// Decodes the scales of up to 16 blocks from column `col`, ready to multiply Codes.
void decode_scales(const Matrix& w, int64_t col, Vec (&scales)[16][2]) {
  const std::byte* from = w.scales + col / kNvfp4Block;
  const int64_t blocks = least(16, (w.cols - col) / kNvfp4Block);
  const Slab slab = w.rows == kPanel && blocks == 16
                        ? read_slab(from, w.scale_stride)
                        : read_edge(from, w.scale_stride, w.rows, blocks);
  for (int word = 0; word < (blocks + 3) / 4; ++word) {
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte) {
      Vec(&pair)[2] = scales[4 * word + byte];
      pair[0] = from_e4m3(slab.low.words[word] >> (8 * byte)) * (1 / Codes::kUnit);
      pair[1] = from_e4m3(slab.high.words[word] >> (8 * byte)) * (1 / Codes::kUnit);
    }
  }
}

/// Hands sink.take(col, low, high) the columns that one slab holds, in order.
template <Encoding kEncoding, typename Sink>
NYBBLE_INLINE void unpack(const Slab& slab, int64_t col, const Vec (*scales)[2], Sink& sink) {
#pragma GCC unroll 4
  for (int64_t j = 0; j < 4; ++j) {
    const Words low = slab.low.words[j];
    const Words high = slab.high.words[j];
    if constexpr (kEncoding == Encoding::f32) {
      sink.take(col + j, as<Vec>(low), as<Vec>(high));
    } else if constexpr (kEncoding == Encoding::f16) {
      sink.take(col + 2 * j, from_f16(low), from_f16(high));
      sink.take(col + 2 * j + 1, from_f16(low >> 16), from_f16(high >> 16));
    } else if constexpr (kEncoding == Encoding::bf16) {
      sink.take(col + 2 * j, as<Vec>(low << 16), as<Vec>(high << 16));
      sink.take(col + 2 * j + 1, as<Vec>(low & 0xFFFF0000U), as<Vec>(high & 0xFFFF0000U));
    } else {
      const Codes low_codes(low);
      const Codes high_codes(high);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        sink.take(col + 8 * j + i, low_codes.at(i) * scales[j / 2][0],
                  high_codes.at(i) * scales[j / 2][1]);
      }
    }
  }
}

/// Walks along a panel's columns. With kWhole the panel has all its rows, and only whole slabs.
template <Encoding kEncoding, bool kWhole, typename Sink>
NYBBLE_INLINE void walk(const Matrix& w, Sink& sink) {
  constexpr bool kPacked = kEncoding == Encoding::nvfp4;
  constexpr int64_t kWideCols = kEncoding == Encoding::f32 ? 4 : 8;
  constexpr int64_t kSlabCols = kPacked ? 32 : kWideCols;
  constexpr int64_t kScaledCols = 16 * kNvfp4Block;
  const int64_t stride = w.stride;
  const int64_t cols = w.cols;
  const std::byte* from = w.data;

  for (int64_t first = 0; first < cols; first += kScaledCols) {
    Vec scales[16][2];
    if constexpr (kPacked) {
      decode_scales(w, first, scales);
    }
    const int64_t last = least(cols, first + kScaledCols);
    for (int64_t col = first; col < last; col += kSlabCols, from += 16) {
      const Slab slab = kWhole || (w.rows == kPanel && col + kSlabCols <= cols)
                            ? read_slab(from, stride)
                            : read_edge(from, stride, w.rows, (cols - col) * 16 / kSlabCols);
      sink.prepare();
      unpack<kEncoding>(slab, col, scales + (col - first) / kNvfp4Block, sink);
    }
  }
}

/// Stores the columns as they come, and fetches the same ones of the next panel.
struct PanelWriter {
  float* out;
  uintptr_t ahead;
  int64_t stride;
  int64_t slabs;

  /// Four slabs share a cache line of each row, so each fetches a quarter of the rows.
  NYBBLE_INLINE void prepare() {
    for (int64_t row = 0; row < kPanel; row += 4) {
      prefetch(ahead + (row + slabs % 4) * stride + slabs / 4 * 64);
    }
    ++slabs;
  }

  NYBBLE_INLINE void take(int64_t col, Vec low, Vec high) const {
    store_f32(out + col * kPanel, low);
    store_f32(out + col * kPanel + kLanes, high);
  }
};

void decode_panel(const Matrix& w, float* out) {
  PanelWriter writer = {out, address_of(w.data) + kPanel * w.stride, w.stride, 0};
  switch (w.encoding) {
    case Encoding::f32:
      walk<Encoding::f32, false>(w, writer);
      break;
    case Encoding::f16:
      walk<Encoding::f16, false>(w, writer);
      break;
    case Encoding::bf16:
      walk<Encoding::bf16, false>(w, writer);
      break;
    case Encoding::nvfp4:
      walk<Encoding::nvfp4, false>(w, writer);
      break;
  }
}

/// Multiplies the columns as they come. A panel is read across its rows, which defeats the
/// processor's own prefetching, so this also fetches the next panel in address order.
template <int kHeight>
struct PanelMultiplier {
  const float* x;
  int64_t x_row;
  uintptr_t ahead;
  Vec sums[kHeight][2];

  NYBBLE_INLINE void prepare() {
    for (int64_t line = 0; line < 16 * kPanel; line += 64) {
      prefetch(ahead + line);
    }
    ahead += 16 * kPanel;
  }

  NYBBLE_INLINE void take(int64_t col, Vec low, Vec high) {
#pragma GCC unroll 4
    for (int i = 0; i < kHeight; ++i) {
      const Vec factor = splat(x[i * x_row + col]);
      sums[i][0] = mul_add(factor, low, sums[i][0]);
      sums[i][1] = mul_add(factor, high, sums[i][1]);
    }
  }
};

template <Encoding kEncoding, int kHeight>
void stream_rows(const float* x, int64_t rows, const Matrix& w, float* c, int64_t c_row) {
  if constexpr (kHeight > 1) {
    if (rows < kHeight) {
      stream_rows<kEncoding, kHeight - 1>(x, rows, w, c, c_row);
      return;
    }
  }
  Matrix panel = w;
  panel.rows = kPanel;
  for (int64_t col = 0; col < w.rows; col += kPanel) {
    panel.data = w.data + col * w.stride;
    panel.scales = w.scales + col * w.scale_stride;
    const uintptr_t next = address_of(panel.data) + kPanel * w.stride;
    PanelMultiplier<kHeight> multiplier = {x, w.cols, next, {}};
    walk<kEncoding, true>(panel, multiplier);
#pragma GCC unroll 4
    for (int i = 0; i < kHeight; ++i) {
      store_f32(c + i * c_row + col, multiplier.sums[i][0]);
      store_f32(c + i * c_row + col + kLanes, multiplier.sums[i][1]);
    }
  }
}

void stream(const float* x, int64_t rows, const Matrix& w, float* c, int64_t c_row) {
  switch (w.encoding) {
    case Encoding::f32:
      stream_rows<Encoding::f32, kMaxStreamRows>(x, rows, w, c, c_row);
      break;
    case Encoding::f16:
      stream_rows<Encoding::f16, kMaxStreamRows>(x, rows, w, c, c_row);
      break;
    case Encoding::bf16:
      stream_rows<Encoding::bf16, kMaxStreamRows>(x, rows, w, c, c_row);
      break;
    case Encoding::nvfp4:
      stream_rows<Encoding::nvfp4, kMaxStreamRows>(x, rows, w, c, c_row);
      break;
  }
}

int64_t spin() {
  constexpr int64_t kRounds = 1 << 18;
  constexpr int kChains = 12;
  Vec sums[kChains];
  for (int i = 0; i < kChains; ++i) {
    sums[i] = splat(static_cast<float>(i));
  }
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) {
      sum = mul_add(sum, splat(-0.9371F), splat(0.7213F));
    }
  }
  for (const Vec& sum : sums) {
    consume(sum);
  }
  return kRounds * kChains * kLanes;
}

void skim(const std::byte* data, int64_t bytes) {
  constexpr int64_t kAhead = 8192;
  Words seen = {};
  for (int64_t line = 0; line < bytes; line += 64) {
    prefetch(address_of(data) + line + kAhead);
    seen |= read<Words>(data + line);
  }
  consume(as<Vec>(seen));
}

}  // namespace

constinit const ProductKernels kProducts = {
    .panel = kPanel,
    .tile_rows = kTileRows,
    .multiply = multiply,
    .decode = decode,
    .decode_panel = decode_panel,
    .stream = stream,
    .spin = spin,
    .skim = skim,
};

}  // namespace nybble::cpu::NYBBLE_ISA
