#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "backend/arguments.h"
#include "backend/projections.h"
#include "core/arena.h"
#include "core/error.h"
#include "core/tensor.h"
#include "format/matrix.h"

namespace nybble {

class Link;

/// One weight matrix, or one for each expert, in whatever layout its back end likes best.
class Weight {
 public:
  Weight(int64_t matrices, Shape shape) : matrices_(matrices), shape_(shape) {}
  Weight(const Weight&) = delete;
  Weight& operator=(const Weight&) = delete;
  virtual ~Weight() = default;

  int64_t matrices() const { return matrices_; }
  Shape shape() const { return shape_; }  ///< [out, in], of each matrix
  virtual int64_t bytes() const = 0;      ///< what it holds or maps

  void check_choice(std::span<const int32_t> chosen) const {
    require(!chosen.empty(), "a weight needs at least one matrix");
    for (const int32_t index : chosen) {
      require(index >= 0 && index < matrices_, "there is no matrix ", index, " among ", matrices_);
    }
  }

 private:
  int64_t matrices_;
  Shape shape_;
};

/// A device's memory and kernels. Calls take effect in order, and come from one thread at a time.
///
/// Tensors with no stated type are activations: bf16, or on the CPU also f32, and the same
/// throughout a call. Arithmetic is in f32. Callers check shapes and allocate outputs, which come
/// last and are overwritten unless said otherwise. Any tensor may have no rows, and any width is
/// allowed unless said otherwise.
///
/// Two rules hold for every kernel. A token's result is the same, bit for bit, whatever else the
/// batch holds and wherever its keys are stored. And a call gives the same bits every time, on any
/// number of threads: sums over tokens run in a fixed order, or in integers.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// "cpu" or "cuda".
  virtual std::string device() const = 0;
  /// For people: "cpu (avx2, 8 threads)".
  virtual std::string description() const = 0;
  virtual bool supports(DType activations) const = 0;

  // Memory.

  virtual const Arena& arena() const = 0;
  /// What the device could still allocate.
  virtual int64_t free_bytes() const = 0;
  /// Fills `to` from host memory, which may be reused on return.
  virtual void write(const void* host, const Tensor& to) = 0;
  /// Waits for `from` and copies it to host memory.
  virtual void read(const Tensor& from, void* host) = 0;
  /// Copies a tensor, as it was when the read started, to host memory.
  using PendingRead = std::function<void(void* host)>;
  /// A read that waits only for the calls made before this one, so the device need not fall idle.
  virtual PendingRead start_read(const Tensor& from) = 0;
  virtual void synchronize() = 0;
  virtual void zero(const Tensor& tensor) = 0;
  /// For what does not fit on the device: see link.h.
  virtual Link& link() = 0;

  /// Frozen matrices of one shape, in any mix of encodings. NVFP4 stays packed; a back end may
  /// round other encodings to bf16.
  virtual std::shared_ptr<const Weight> load_weight(std::span<const HostMatrix> matrices) = 0;
  /// A weight that shares the elements of `stacked` [matrices * out, in], and sees them change.
  virtual std::shared_ptr<const Weight> view_weight(const Tensor& stacked, int64_t matrices) = 0;
  /// Some matrices of `stack`, in its memory, with the bits that they would give if loaded alone.
  /// They may repeat. Its `bytes` are only those that it adds.
  virtual std::shared_ptr<const Weight> select_matrices(std::shared_ptr<const Weight> stack,
                                                        std::span<const int32_t> chosen) = 0;

  // Products.

  /// y = scale * x Wᵀ, or as `product` says. y is f32 or has x's type.
  virtual void matmul(const Tensor& x, const Weight& weight, const Product& product,
                      const Tensor& y) = 0;
  /// Adds that product's gradient by its weight to `dw`, f32 [matrices * out, in], whatever
  /// `product.accumulate` says. `dy` has x's type.
  virtual void matmul_weight_gradient(const Tensor& x, const Tensor& dy, const Product& product,
                                      const Tensor& dw) = 0;
  /// Unless a back end fuses them, these are calls of gather_rows, matmul and swiglu.
  virtual void project(const Projections& projections);
  /// Row i of y is row ids[i] of `table`, decoded.
  virtual void embed(const Weight& table, const Tensor& ids, const Tensor& y) = 0;
  /// Adds row i of dy to row ids[i] of `dtable`, f32. Ids may repeat.
  virtual void embed_gradient(const Tensor& dy, const Tensor& ids, const Tensor& dtable) = 0;

  // Copies and sums.

  /// Copies, converting between f32 and bf16 if the types differ.
  virtual void convert(const Tensor& x, const Tensor& y) = 0;
  /// Copies `width` columns, and leaves y's others alone.
  virtual void copy_columns(const Tensor& x, int64_t x_begin, int64_t width, const Tensor& y,
                            int64_t y_begin) = 0;
  /// y[i] = x[indices[i]].
  virtual void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) = 0;
  /// y[indices[i]] = x[i], for distinct indices. Leaves y's other rows alone.
  virtual void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) = 0;
  /// y[j] = x[i] for each (i, j) of `pairs` [count, 2], whose j are distinct. All are i32.
  virtual void copy_entries(const Tensor& x, const Tensor& pairs, const Tensor& y) = 0;
  /// Zeroes each row i of x unless owners[i] is `owner`; or, with `rows`, owners[rows[i]].
  virtual void keep_rows(const Tensor& owners, const Tensor& rows, int32_t owner,
                         const Tensor& x) = 0;
  /// y = a + b, all bf16 or all f32, on any back end. y may be a.
  virtual void add(const Tensor& a, const Tensor& b, const Tensor& y) = 0;
  /// Adds the f32 row `bias` to every row. y may be x.
  virtual void add_bias(const Tensor& x, const Tensor& bias, const Tensor& y) = 0;
  /// Adds every row of dy to the f32 row `dbias`.
  virtual void bias_gradient(const Tensor& dy, const Tensor& dbias) = 0;

  // Normalization and activation. Gains and biases are f32 rows.

  virtual void rms_norm(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& y) = 0;
  /// Also adds to `dgain`, if present.
  virtual void rms_norm_gradient(const Tensor& x, const Tensor& gain, float epsilon,
                                 const Tensor& dy, const Tensor& dx, const Tensor& dgain) = 0;
  virtual void layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon,
                          const Tensor& y) = 0;
  /// y = silu(gate) * up.
  virtual void swiglu(const Tensor& gate, const Tensor& up, const Tensor& y) = 0;
  virtual void swiglu_gradient(const Tensor& gate, const Tensor& up, const Tensor& dy,
                               const Tensor& dgate, const Tensor& dup) = 0;

  // Attention.

  /// `angles`, f32 [tokens, 2 * frequencies], receives the cosines and then the sines of the f32
  /// products position * frequency, times `magnitude`. Accurate at positions in the millions.
  virtual void rope_angles(const Tensor& positions, const Tensor& frequencies, float magnitude,
                           const Tensor& angles) = 0;
  /// Rotates every head of x [tokens, heads * head_dim]. Pairs stay in their columns, and the
  /// other columns are copied.
  virtual void rope(const Tensor& x, const Tensor& angles, const Rotation& rotation,
                    const Tensor& y) = 0;
  /// Each row of `selection`, i32 [tokens, top_k], receives the positions of the query's best
  /// min(top_k, position + 1) visible keys in rising order, then -1s. Ties, -0 with 0 among them,
  /// go to the lower position. Works in memory that grows linearly with the keys.
  virtual void select_keys(const Indexing& indexing, const Tensor& selection) = 0;
  virtual void attend(const Attention& attention, const AttentionOutput& output) = 0;
  /// The keys must be a batch's own rows, from position zero, and the queries its last rows.
  virtual void attend_gradient(const Attention& attention, const AttentionOutput& output,
                               const Tensor& doutput, const AttentionGradients& gradients) = 0;
  /// Row rows[i] of `packed` receives keys[i] in E4M3, with a scale: see packed_keys.h.
  virtual void pack_keys(const Tensor& keys, const Tensor& rows, const Tensor& packed) = 0;
  /// Widens each row that the queries may read, by `layout` and the optional `selection`, into the
  /// same row of `keys`. Other rows may be widened too.
  virtual void unpack_keys(const Tensor& packed, const KeyLayout& layout, const Tensor& selection,
                           const Tensor& keys) = 0;

  // Mixture of experts.

  /// Chooses from f32 `logits` [tokens, experts] by score plus the optional f32 `bias`; gates use
  /// the scores alone. Ties go to the lower expert. Choices are distinct and valid even for NaN.
  virtual void route(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
                     const Routes& routes) = 0;
  /// `dgates` and `dlogits` are f32.
  virtual void route_gradient(const Tensor& logits, const RouterRule& rule, const Tensor& experts,
                              const Tensor& dgates, const Tensor& dlogits) = 0;
  virtual void sort_by_expert(const Tensor& experts, const ExpertOrder& order) = 0;
  /// y[t] = the sum over k, in order, of gates[t][k] * x[rows[t][k]]. Absent gates count as one.
  virtual void combine(const Tensor& x, const Tensor& rows, const Tensor& gates,
                       const Tensor& y) = 0;
  /// `dgates` is f32.
  virtual void combine_gradient(const Tensor& x, const Tensor& rows, const Tensor& gates,
                                const Tensor& dy, const Tensor& dx, const Tensor& dgates) = 0;

  // Tokens.

  virtual void score_tokens(const ScoredLogits& input, const TokenScores& scores) = 0;
  /// From the f32 gradients of the log-probabilities and, if present, of the entropies, to
  /// `dlogits`, which is an activation.
  virtual void score_tokens_gradient(const ScoredLogits& input, const TokenScores& scores,
                                     const Tensor& dlogprobs, const Tensor& dentropies,
                                     const Tensor& dlogits) = 0;
  /// For each distinct (row, token) of `entries`, i32 [count, 2], divides a positive f32 logit by
  /// penalties[row], and multiplies a negative one.
  virtual void penalize(const Tensor& entries, const Tensor& penalties, const Tensor& logits) = 0;
  /// For each distinct (row, token) of `entries`, adds that entry's f32 addend to the logit.
  virtual void adjust_logits(const Tensor& entries, const Tensor& addends,
                             const Tensor& logits) = 0;
  /// In logits' distinct row rows[i], token t becomes minus infinity unless bit t % 32 of
  /// masks[i][t / 32] is set. `masks` is i32; a token past its width is not allowed.
  virtual void mask_logits(const Tensor& rows, const Tensor& masks, const Tensor& logits) = 0;
  /// Picks an i32 token from each row of f32 logits: a valid index even for NaN.
  virtual void sample(const Tensor& logits, const Sampling& sampling, const Tensor& tokens) = 0;

  // Distributions. Logits and figures are f32.

  /// Each row of `tokens`, i32 [rows, k], receives the tokens with the largest logits, best first.
  /// Ties go to the lower token. k is at most the vocabulary and kMostTopTokens.
  virtual void top_tokens(const Tensor& logits, const Tensor& tokens) = 0;
  /// score_tokens, with its bits, for several tokens a row: those and `logprobs` are [rows, k].
  virtual void pick_logprobs(const ScoredLogits& input, const Tensor& logprobs,
                             const Tensor& log_sum_exp) = 0;
  /// A row's tokens must be distinct. `dlogits` is an activation.
  virtual void pick_logprobs_gradient(const ScoredLogits& input, const Tensor& log_sum_exp,
                                      const Tensor& dlogprobs, const Tensor& dlogits) = 0;
  /// Each row's KL divergence, and if `dlogits`, an activation, is present, its gradient by
  /// `input.logits`. Equal rows give exactly zero.
  virtual void divergence(const Divergence& input, const Tensor& divergences,
                          const Tensor& dlogits) = 0;

  // Quantized activations, and statistics.

  /// Rounds x / `scale` to NVFP4, as W4A4 kernels do, and gives each code times its block's scale.
  /// The width is a multiple of 16.
  /// `counts`, optional, holds two 64-bit sums in four i32: the blocks that were too large for the
  /// largest block scale, and all blocks.
  virtual void round_activations(const Tensor& x, float scale, const Tensor& y,
                                 const Tensor& counts) = 0;
  /// Each row's Euclidean norm and its largest magnitude, in f32.
  virtual void row_norms(const Tensor& x, const Tensor& norms, const Tensor& largest) = 0;

  // Optimizer.

  /// `sum`, one f32, receives the sum of the squares of the f32 tensor x.
  virtual void sum_squares(const Tensor& x, const Tensor& sum) = 0;
  virtual void adamw(const AdamUpdate& update) = 0;

  // Fused forms. Unless a back end has kernels for them, they are calls of those above.

  /// Row i of y, or row rows[i] if those distinct i32 indices are present, receives the strips side
  /// by side. `right` may have no width.
  virtual void join_strips(const Strip& left, const Strip& right, const Tensor& rows,
                           const Tensor& y);
  /// sum = a + b, and y = rms_norm(sum), with the bits of those two.
  virtual void add_rms_norm(const Tensor& a, const Tensor& b, const Tensor& gain, float epsilon,
                            const Tensor& sum, const Tensor& y);
  /// route, and sort_by_expert of its choices.
  virtual void route_and_sort(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
                              const Routes& routes, const ExpertOrder& order);
  /// combine and add, with their bits.
  virtual void combine_and_add(const Tensor& x, const Tensor& rows, const Tensor& gates,
                               const Addends& addends, const Tensor& y);

  // Repetition.

  using Pass = std::function<Tensor()>;

  /// A pass that does what `pass` does, perhaps by replaying its kernels without calling it. So
  /// `pass` must always queue the same kernels, on its own temporaries and on tensors that outlive
  /// the returned pass, and neither write nor read from the host. A result lasts until the next.
  virtual Pass repeatable(Pass pass) { return pass; }

  // Conveniences.

  Tensor empty(DType dtype, Shape shape) const { return arena().temporary(dtype, shape); }
  Tensor empty_like(const Tensor& other) const { return empty(other.dtype(), other.shape()); }

  /// A new f32 or i32 row.
  template <typename T>
  Tensor upload(const std::vector<T>& values) {
    Tensor row = empty(dtype_of<T>(), {1, std::ssize(values)});
    write(values.data(), row);
    return row;
  }

  template <typename T>
  std::vector<T> download(const Tensor& tensor) {
    require(tensor.dtype() == dtype_of<T>(), "cannot read ", tensor.dtype(), " as ", dtype_of<T>());
    std::vector<T> values(tensor.size());
    read(tensor, values.data());
    return values;
  }

 private:
  template <typename T>
  static constexpr DType dtype_of() {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t>);
    return std::is_same_v<T, float> ? DType::f32 : DType::i32;
  }
};

}  // namespace nybble
