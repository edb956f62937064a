#pragma once

// The kernels of backend.h, which states what each does, as functions that queue work on a device.

#include <cstdint>

#include "backend/arguments.h"
#include "backend/cuda/device.h"
#include "backend/cuda/weight.h"

namespace nybble::cuda {

// matmul.cu
void portable_matmul(const Device& device, const Tensor& x, const DeviceWeight& weight,
                     const Product& product, const Tensor& y);

// products.cpp
void matmul(const Device& device, const Tensor& x, const DeviceWeight& weight,
            const Product& product, const Tensor& y);

/// Does nothing and returns false unless this GPU has a fused kernel for these shapes.
bool project_fused(const Device& device, const Projections& projections);

// weight_gradient.cu
void matmul_weight_gradient(const Device& device, const Tensor& x, const Tensor& dy,
                            const Product& product, const Tensor& dw);

// embedding.cu
void embed(const Device& device, const DeviceWeight& table, const Tensor& ids, const Tensor& y);
void embed_gradient(const Device& device, const Tensor& dy, const Tensor& ids,
                    const Tensor& dtable);

// copies.cu
void convert(const Device& device, const Tensor& x, const Tensor& y);
void copy_columns(const Device& device, const Tensor& x, int64_t x_begin, int64_t width,
                  const Tensor& y, int64_t y_begin);
void gather_rows(const Device& device, const Tensor& x, const Tensor& indices, const Tensor& y);
void scatter_rows(const Device& device, const Tensor& x, const Tensor& indices, const Tensor& y);
void copy_entries(const Device& device, const Tensor& x, const Tensor& pairs, const Tensor& y);
void keep_rows(const Device& device, const Tensor& owners, const Tensor& rows, int32_t owner,
               const Tensor& x);
void add(const Device& device, const Tensor& a, const Tensor& b, const Tensor& y);
void add_bias(const Device& device, const Tensor& x, const Tensor& bias, const Tensor& y);
void bias_gradient(const Device& device, const Tensor& dy, const Tensor& dbias);
/// Adds the f32 rows of `partials`, in order, to `sums`, which has as many elements as one row.
void add_rows(const Device& device, const Tensor& partials, const Tensor& sums);

// normalization.cu
void rms_norm(const Device& device, const Tensor& x, const Tensor& gain, float epsilon,
              const Tensor& y);
void add_rms_norm(const Device& device, const Tensor& a, const Tensor& b, const Tensor& gain,
                  float epsilon, const Tensor& sum, const Tensor& y);
void rms_norm_gradient(const Device& device, const Tensor& x, const Tensor& gain, float epsilon,
                       const Tensor& dy, const Tensor& dx, const Tensor& dgain);
void layer_norm(const Device& device, const Tensor& x, const Tensor& gain, const Tensor& bias,
                float epsilon, const Tensor& y);

// activation.cu
void swiglu(const Device& device, const Tensor& gate, const Tensor& up, const Tensor& y);
void swiglu_gradient(const Device& device, const Tensor& gate, const Tensor& up, const Tensor& dy,
                     const Tensor& dgate, const Tensor& dup);

// rope.cu
void rope_angles(const Device& device, const Tensor& positions, const Tensor& frequencies,
                 float magnitude, const Tensor& angles);
void rope(const Device& device, const Tensor& x, const Tensor& angles, const Rotation& rotation,
          const Tensor& y);

// strips.cu
void join_strips(const Device& device, const Strip& left, const Strip& right, const Tensor& rows,
                 const Tensor& y);

// indexer.cu
void select_keys(const Device& device, const Indexing& indexing, const Tensor& selection);

// attention.cu
void attend(const Device& device, const Attention& attention, const AttentionOutput& output);

// attention_gradient.cu
void attend_gradient(const Device& device, const Attention& attention,
                     const AttentionOutput& output, const Tensor& doutput,
                     const AttentionGradients& gradients);

// packed_keys.cu
void pack_keys(const Device& device, const Tensor& keys, const Tensor& rows, const Tensor& packed);
void unpack_keys(const Device& device, const Tensor& packed, const KeyLayout& layout,
                 const Tensor& selection, const Tensor& keys);

// router.cu
void route(const Device& device, const Tensor& logits, const Tensor& bias, const RouterRule& rule,
           const Routes& routes);
void route_and_sort(const Device& device, const Tensor& logits, const Tensor& bias,
                    const RouterRule& rule, const Routes& routes, const ExpertOrder& order);
void route_gradient(const Device& device, const Tensor& logits, const RouterRule& rule,
                    const Tensor& experts, const Tensor& dgates, const Tensor& dlogits);

// experts.cu
void sort_by_expert(const Device& device, const Tensor& experts, const ExpertOrder& order);
void combine(const Device& device, const Tensor& x, const Tensor& rows, const Tensor& gates,
             const Tensor& y);
void combine_and_add(const Device& device, const Tensor& x, const Tensor& rows, const Tensor& gates,
                     const Addends& addends, const Tensor& y);
void combine_gradient(const Device& device, const Tensor& x, const Tensor& rows,
                      const Tensor& gates, const Tensor& dy, const Tensor& dx,
                      const Tensor& dgates);

// scores.cu
void score_tokens(const Device& device, const ScoredLogits& input, const TokenScores& scores);
void score_tokens_gradient(const Device& device, const ScoredLogits& input,
                           const TokenScores& scores, const Tensor& dlogprobs,
                           const Tensor& dentropies, const Tensor& dlogits);
void pick_logprobs(const Device& device, const ScoredLogits& input, const Tensor& logprobs,
                   const Tensor& log_sum_exp);
void pick_logprobs_gradient(const Device& device, const ScoredLogits& input,
                            const Tensor& log_sum_exp, const Tensor& dlogprobs,
                            const Tensor& dlogits);

// distributions.cu
void top_tokens(const Device& device, const Tensor& logits, const Tensor& tokens);
void divergence(const Device& device, const Divergence& input, const Tensor& divergences,
                const Tensor& dlogits);

// sampling.cu
void penalize(const Device& device, const Tensor& entries, const Tensor& penalties,
              const Tensor& logits);
void adjust_logits(const Device& device, const Tensor& entries, const Tensor& addends,
                   const Tensor& logits);
void mask_logits(const Device& device, const Tensor& rows, const Tensor& masks,
                 const Tensor& logits);
void sample(const Device& device, const Tensor& logits, const Sampling& sampling,
            const Tensor& tokens);

// blocks.cu
void round_activations(const Device& device, const Tensor& x, float scale, const Tensor& y,
                       const Tensor& counts);
void row_norms(const Device& device, const Tensor& x, const Tensor& norms, const Tensor& largest);

// optimizer.cu
void sum_squares(const Device& device, const Tensor& x, const Tensor& sum);
void adamw(const Device& device, const AdamUpdate& update);

// probe.cu
/// Whether this build holds code that the current GPU can run.
bool has_kernels_for_current_device();

}  // namespace nybble::cuda
