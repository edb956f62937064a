#pragma once

// The single-threaded kernels that vector/ and bf16/ provide once for each instruction set.
//
// The linker keeps one copy of an inline function, and might pick the one built for AVX-512. So
// these structs have no member functions or default values, and those folders call no inline
// function from outside their own namespace, not even std::min.

#include <cstddef>
#include <cstdint>

#include "format/matrix.h"

namespace nybble::cpu {

/// The most floats in a vector of any instruction set.
constexpr int64_t kMaxLanes = 16;
/// The most rows of x that ProductKernels::stream takes.
constexpr int64_t kMaxStreamRows = 4;

/// A window on f32 or bf16 rows. Null data stands for an absent argument.
struct Rows {
  void* data;
  int64_t stride;  ///< in elements
  bool bf16;
};

/// A window on a weight, without its global scale. In NVFP4 it starts at a block's edge.
struct Matrix {
  Encoding encoding;
  const std::byte* data;
  int64_t stride;  ///< in bytes
  const std::byte* scales;
  int64_t scale_stride;
  int64_t rows;
  int64_t cols;
};

/// c [rows, cols] = a [rows, depth] b [depth, cols], in f32. Each element is one chain of
/// multiply-adds in rising depth. The rows of b and c have room for whole vectors.
struct Multiplication {
  const float* a;
  int64_t a_row;   ///< elements from one row of a to the next
  int64_t a_step;  ///< and from one depth to the next
  const float* b;
  int64_t b_step;
  float* c;
  int64_t c_row;
  int64_t rows;
  int64_t cols;
  int64_t depth;  ///< at least one
  bool resume;    ///< continue the chains from c, in place of zero
};

struct ProductKernels {
  int64_t panel;      ///< the columns of one register tile: two vectors
  int64_t tile_rows;  ///< and its rows

  void (*multiply)(const Multiplication& work);
  /// Decodes w to f32 rows that have room for whole vectors.
  void (*decode)(const Matrix& w, float* out, int64_t stride);
  /// Decodes at most `panel` rows of w, transposed, to out [w.cols rounded up to 32, panel].
  void (*decode_panel)(const Matrix& w, float* out);
  /// c = x wᵀ for a few rows of x [rows, w.cols], with the bits that `multiply` gives, decoding in
  /// registers. w has a multiple of `panel` rows and of 32 columns.
  void (*stream)(const float* x, int64_t rows, const Matrix& w, float* c, int64_t c_row);
  /// Runs bare multiply-adds for about a millisecond, and returns their number.
  int64_t (*spin)();
  /// Reads whole pages as fast as it can, and does nothing with them.
  void (*skim)(const std::byte* data, int64_t bytes);
};

/// y = scale * x wᵀ, or scale * x w if transposed: one thread's block of a product.
struct BlockProduct {
  Rows x;
  const int32_t* picks;  ///< each token's row of x; null: the tokens are its first rows
  int64_t tokens;
  Matrix w;
  bool transposed;
  float scale;
  bool accumulate;
  Rows y;
};

/// The least contraction that Bf16Kernels are worth using for.
constexpr int64_t kLeastBf16Depth = 32;

/// Products of bf16 activations with bf16 or NVFP4 weights, on the processor's bf16 instructions.
struct Bf16Kernels {
  int64_t speed;  ///< roughly, in multiply-adds a cycle
  int64_t panel;  ///< blocks are best a multiple of this wide

  int64_t (*scratch_bytes)(const BlockProduct& work);
  /// `scratch` is aligned to a cache line.
  void (*multiply)(const BlockProduct& work, std::byte* scratch);
  /// Runs the bare multiplying instruction for about a millisecond. Returns the multiply-adds.
  int64_t (*spin)();
};

struct Extent {
  int64_t rows;
  int64_t cols;
};

struct Norm {
  const float* gain;
  const float* bias;  ///< layer norm only
  float epsilon;
};

/// The rotation of each head's `2 * half` columns from `offset`.
struct Turn {
  const float* angles;  ///< [rows, 2 * half]
  int64_t half;
  int64_t head_dim;
  int64_t offset;
  bool interleaved;
  bool inverse;
};

/// AdamUpdate, with its constants folded.
struct AdamStep {
  float* master;
  const float* gradient;
  float* mean;
  float* variance;
  float gradient_scale;
  float beta1;
  float beta2;
  float epsilon;
  float decay;            ///< multiplies the master first
  float step_size;        ///< the learning rate over the mean's correction
  float root_correction;  ///< the root of the variance's correction
};

struct RowKernels {
  /// y = x.
  void (*convert)(Extent extent, const Rows& x, const Rows& y);
  /// y = scale * x + addend, which may be absent, or be y. A stride of zero repeats a row.
  void (*scale_add)(Extent extent, float scale, const Rows& x, const Rows& addend, const Rows& y);
  /// The dot product of each row of a with the same row of b.
  void (*dot)(Extent extent, const Rows& a, const Rows& b, float* dots);
  /// One row y = the sum over k of gates[k] * x[rows[k]]. Null gates count as one.
  void (*combine)(Extent extent, const Rows& x, const int32_t* rows, const float* gates,
                  const Rows& y);
  void (*rms_norm)(Extent extent, const Rows& x, const Norm& norm, const Rows& y);
  /// Adds to `dgain` unless it is null.
  void (*rms_norm_gradient)(Extent extent, const Rows& x, const Norm& norm, const Rows& dy,
                            const Rows& dx, float* dgain);
  void (*layer_norm)(Extent extent, const Rows& x, const Norm& norm, const Rows& y);
  void (*swiglu)(int64_t count, const Rows& gate, const Rows& up, const Rows& y);
  void (*swiglu_gradient)(int64_t count, const Rows& gate, const Rows& up, const Rows& dy,
                          const Rows& dgate, const Rows& dup);
  /// Writes only the rotated columns.
  void (*rotate)(Extent extent, const Rows& x, const Turn& turn, const Rows& y);
  void (*adamw)(int64_t count, const AdamStep& step);
};

/// With z = (x - top) * scale: the sums of exp(z) and of z exp(z).
struct Moments {
  float mass;
  float weighted;
};

/// What the gradient of one row's token scores needs.
struct ScoreGradient {
  int64_t token;
  float temperature;
  float log_sum_exp;
  float entropy;
  float dlogprob;
  float dentropy;
};

/// What the gradient of one row of attention scores needs.
struct SoftmaxGradient {
  int64_t visible;
  float scale;
  float log_sum_exp;
  float delta;  ///< the output's dot product with its gradient
};

struct SoftmaxKernels {
  /// Skips NaN. Minus infinity if nothing is left.
  float (*largest)(const float* x, int64_t count);
  /// y = exp((x - top) * scale), and returns its sum. y may be x.
  float (*exponentiate)(const float* x, int64_t count, float top, float scale, float* y);
  /// The same in place, on rows of attention scores that have room for whole vectors. Each row's
  /// own largest score is its top.
  void (*exponentiate_rows)(Extent extent, float* scores, int64_t stride, float scale, float* tops,
                            float* masses);
  /// A value that at least k of x reach, and at most k exceed. If more than k reach it, it is the
  /// k-th largest. x holds no NaN.
  float (*kth_edge)(const float* x, int64_t count, int64_t k);
  Moments (*moments)(const float* x, int64_t count, float top, float scale);
  void (*score_gradient)(const float* logits, int64_t count, const ScoreGradient& row,
                         const Rows& dlogits);
  /// In place: scores become probabilities, and the probabilities' gradients become the scores'.
  /// Both are zero from `row.visible` on, and have room for whole vectors.
  void (*softmax_gradient)(float* scores, float* gradients, int64_t count,
                           const SoftmaxGradient& row);
  /// sums[j] = the sum over rows of weights[row] * relu(scores[row][j]).
  void (*sum_rectified)(Extent extent, const float* scores, int64_t stride, const float* weights,
                        float* sums);
};

namespace portable {
extern const ProductKernels kProducts;
extern const RowKernels kRows;
extern const SoftmaxKernels kSoftmax;
}  // namespace portable

namespace avx2 {
extern const ProductKernels kProducts;
extern const RowKernels kRows;
extern const SoftmaxKernels kSoftmax;
}  // namespace avx2

namespace avx512 {
extern const ProductKernels kProducts;
extern const RowKernels kRows;
extern const SoftmaxKernels kSoftmax;
}  // namespace avx512

namespace avx512_bf16 {
extern const Bf16Kernels kBf16;
}  // namespace avx512_bf16

namespace amx {
extern const Bf16Kernels kBf16;
}  // namespace amx

}  // namespace nybble::cpu
