#pragma once

#include <functional>

#include "backend/backend.h"
#include "backend/cpu/cpu.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/support.h"
#include "core/thread_pool.h"

namespace nybble::cpu {

/// The kernels of one instruction set.
struct Kernels {
  const char* name;
  const ProductKernels* products;
  const RowKernels* rows;
  const SoftmaxKernels* softmax;
  const Bf16Kernels* bf16 = nullptr;  ///< if the set has bf16 instructions
};

/// Those that `options` name, or the best. Fails if this processor cannot run them.
Kernels choose_kernels(const CpuOptions& options);

/// Divides each call among threads, and leaves the arithmetic to the vector kernels.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads);

  std::string device() const override;
  std::string description() const override;
  bool supports(DType activations) const override;

  // Memory: cpu.cpp.

  const Arena& arena() const override;
  int64_t free_bytes() const override;
  void write(const void* host, const Tensor& to) override;
  void read(const Tensor& from, void* host) override;
  PendingRead start_read(const Tensor& from) override;
  void synchronize() override;
  void zero(const Tensor& tensor) override;
  Link& link() override { return *link_; }

  // Weights: weights.cpp.

  std::shared_ptr<const Weight> load_weight(std::span<const HostMatrix> matrices) override;
  std::shared_ptr<const Weight> view_weight(const Tensor& stacked, int64_t matrices) override;
  std::shared_ptr<const Weight> select_matrices(std::shared_ptr<const Weight> stack,
                                                std::span<const int32_t> chosen) override;
  void embed(const Weight& table, const Tensor& ids, const Tensor& y) override;
  void embed_gradient(const Tensor& dy, const Tensor& ids, const Tensor& dtable) override;

  // Products: products.cpp and weight_gradient.cpp.

  void matmul(const Tensor& x, const Weight& weight, const Product& product,
              const Tensor& y) override;
  void project(const Projections& projections) override;
  void matmul_weight_gradient(const Tensor& x, const Tensor& dy, const Product& product,
                              const Tensor& dw) override;

  // Copies and sums: rows.cpp.

  void convert(const Tensor& x, const Tensor& y) override;
  void copy_columns(const Tensor& x, int64_t x_begin, int64_t width, const Tensor& y,
                    int64_t y_begin) override;
  void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) override;
  void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) override;
  void copy_entries(const Tensor& x, const Tensor& pairs, const Tensor& y) override;
  void keep_rows(const Tensor& owners, const Tensor& rows, int32_t owner, const Tensor& x) override;
  void add(const Tensor& a, const Tensor& b, const Tensor& y) override;
  void add_bias(const Tensor& x, const Tensor& bias, const Tensor& y) override;
  void bias_gradient(const Tensor& dy, const Tensor& dbias) override;

  // Normalization and activation: rows.cpp.

  void rms_norm(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& y) override;
  void rms_norm_gradient(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& dy,
                         const Tensor& dx, const Tensor& dgain) override;
  void layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon,
                  const Tensor& y) override;
  void swiglu(const Tensor& gate, const Tensor& up, const Tensor& y) override;
  void swiglu_gradient(const Tensor& gate, const Tensor& up, const Tensor& dy, const Tensor& dgate,
                       const Tensor& dup) override;

  // Attention: rope.cpp, indexer.cpp and attention.cpp.

  void rope_angles(const Tensor& positions, const Tensor& frequencies, float magnitude,
                   const Tensor& angles) override;
  void rope(const Tensor& x, const Tensor& angles, const Rotation& rotation,
            const Tensor& y) override;
  void select_keys(const Indexing& indexing, const Tensor& selection) override;
  void attend(const Attention& attention, const AttentionOutput& output) override;
  void attend_gradient(const Attention& attention, const AttentionOutput& output,
                       const Tensor& doutput, const AttentionGradients& gradients) override;

  // The FP8 KV cache: packed_keys.cpp.

  void pack_keys(const Tensor& keys, const Tensor& rows, const Tensor& packed) override;
  void unpack_keys(const Tensor& packed, const KeyLayout& layout, const Tensor& selection,
                   const Tensor& keys) override;

  // Mixture of experts: experts.cpp.

  void route(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
             const Routes& routes) override;
  void route_gradient(const Tensor& logits, const RouterRule& rule, const Tensor& experts,
                      const Tensor& dgates, const Tensor& dlogits) override;
  void sort_by_expert(const Tensor& experts, const ExpertOrder& order) override;
  void combine(const Tensor& x, const Tensor& rows, const Tensor& gates, const Tensor& y) override;
  void combine_gradient(const Tensor& x, const Tensor& rows, const Tensor& gates, const Tensor& dy,
                        const Tensor& dx, const Tensor& dgates) override;

  // Tokens: tokens.cpp.

  void score_tokens(const ScoredLogits& input, const TokenScores& scores) override;
  void score_tokens_gradient(const ScoredLogits& input, const TokenScores& scores,
                             const Tensor& dlogprobs, const Tensor& dentropies,
                             const Tensor& dlogits) override;
  void penalize(const Tensor& entries, const Tensor& penalties, const Tensor& logits) override;
  void adjust_logits(const Tensor& entries, const Tensor& addends, const Tensor& logits) override;
  void mask_logits(const Tensor& rows, const Tensor& masks, const Tensor& logits) override;
  void sample(const Tensor& logits, const Sampling& sampling, const Tensor& tokens) override;

  // Distributions: distributions.cpp.

  void top_tokens(const Tensor& logits, const Tensor& tokens) override;
  void pick_logprobs(const ScoredLogits& input, const Tensor& logprobs,
                     const Tensor& log_sum_exp) override;
  void pick_logprobs_gradient(const ScoredLogits& input, const Tensor& log_sum_exp,
                              const Tensor& dlogprobs, const Tensor& dlogits) override;
  void divergence(const Divergence& input, const Tensor& divergences,
                  const Tensor& dlogits) override;

  // Quantized activations and their statistics: blocks.cpp.

  void round_activations(const Tensor& x, float scale, const Tensor& y,
                         const Tensor& counts) override;
  void row_norms(const Tensor& x, const Tensor& norms, const Tensor& largest) override;

  // Optimizer: optimizer.cpp.

  void sum_squares(const Tensor& x, const Tensor& sum) override;
  void adamw(const AdamUpdate& update) override;

 private:
  /// ThreadPool::for_each, without the allocation that a copy of a large closure would make.
  template <typename Body>
  void parallel(int64_t count, int64_t grain, const Body& body) {
    pool_.for_each(count, grain, std::cref(body));
  }

  /// `project`, with the weights optionally split among heads.
  void multiply(const Projections& projections, const HeadSplit& heads);

  Kernels kernels_;
  Arena arena_;
  ThreadPool pool_;
  std::shared_ptr<Link> link_;
};

}  // namespace nybble::cpu
