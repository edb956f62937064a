#pragma once

// The argument structs of the kernels in backend.h.

#include <cstdint>

#include "core/tensor.h"

namespace nybble {

/// Splits one weight matrix among attention heads: head h owns `size` rows from
/// h * stride + offset, and the h-th of `count` equal column blocks of the input and the output.
/// `stride`, `offset` and `size` are multiples of 16.
struct HeadSplit {
  int64_t count = 0;  ///< zero: no split
  int64_t stride = 0;
  int64_t offset = 0;
  int64_t size = 0;
};

/// How rows meet a weight. At most one of `expert_offsets` and `heads` is set.
struct Product {
  bool transposed = false;  ///< y = x W, the input gradient's form, in place of y = x Wᵀ
  float scale = 1;
  bool accumulate = false;  ///< add to the output, in f32, before it is rounded
  Tensor expert_offsets;    ///< i32, matrices + 1: matrix e takes rows [offsets[e], offsets[e + 1])
  HeadSplit heads;
};

/// Which columns of each head are rotated, and how they pair up.
struct Rotation {
  int64_t head_dim = 0;
  int64_t offset = 0;        ///< the first rotated column; the angle table gives how many follow
  bool interleaved = false;  ///< pairs (2i, 2i + 1), in place of (i, i + half)
  bool inverse = false;      ///< rotate backwards, which is the gradient
};

/// Some columns of x, and what becomes of them as they are copied: at most one of the two options.
struct Strip {
  Tensor x;
  int64_t begin = 0;
  int64_t width = 0;

  Tensor gain;  ///< optional: rms_norm over the strip
  float epsilon = 0;

  /// Optional: rope, with the strip as a head. x has a row for each head of each token.
  Tensor angles;
  bool interleaved = false;
  bool inverse = false;
};

/// Where a batch's queries find their keys. Sequence s owns the query rows from offsets[s] to
/// offsets[s + 1], at consecutive positions. Its key at position j is in row
/// pages[s][j / page_size] + j % page_size, be that a cache's row or one of the batch's own.
/// Rows that hold no visible key may hold anything, NaN included.
struct KeyLayout {
  Tensor offsets;           ///< i32, sequences + 1
  Tensor sequences;         ///< i32, tokens: each query's sequence
  Tensor positions;         ///< i32, tokens: a query sees the keys up to and at its own position
  Tensor pages;             ///< i32 [sequences, most pages]: each page's first row
  int64_t page_size = 0;    ///< a power of two
  int64_t max_keys = 0;     ///< above every position; results do not depend on by how much
  int64_t max_queries = 0;  ///< the most queries that one sequence has
};

/// Causal attention. Query head h reads key head h / (heads / key_heads).
struct Attention {
  Tensor queries;  ///< [tokens, heads * key_dim]
  Tensor keys;     ///< [rows, key_heads * key_dim]
  /// [rows, key_heads * value_dim]. Absent in latent attention, which has one key head, and whose
  /// values are the first `value_dim` columns of the keys.
  Tensor values;
  /// Optional, from select_keys. Listing all visible keys gives the same bits as leaving it out.
  Tensor selection;
  KeyLayout layout;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t key_dim = 0;    ///< a multiple of 16
  int64_t value_dim = 0;  ///< a multiple of 16, at most key_dim
  float scale = 1;        ///< positive
};

struct AttentionOutput {
  Tensor values;       ///< [tokens, heads * value_dim]
  Tensor log_sum_exp;  ///< f32 [tokens, heads], natural logarithm, of the scaled scores
};

/// Shaped like the inputs. In latent attention `values` is absent, and its part is in `keys`.
struct AttentionGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

/// The sparse-attention indexer: key j scores the sum over heads of weight * relu(query · key).
struct Indexing {
  Tensor queries;  ///< [tokens, heads * dim], dim a multiple of 16
  Tensor weights;  ///< f32 [tokens, heads], of either sign
  Tensor keys;     ///< [rows, dim]
  KeyLayout layout;
};

/// How router logits become experts and gates.
struct RouterRule {
  int64_t top_k = 0;
  bool sigmoid = false;    ///< scores are the logits' sigmoids, in place of their softmax
  bool normalize = false;  ///< divide the chosen scores by (their sum + 1e-20)
  float scale = 1;         ///< multiplies the gates last
  /// With several groups of consecutive experts, only the `kept_groups` whose two best biased
  /// scores have the highest sums may be chosen from.
  int64_t groups = 1;
  int64_t kept_groups = 1;
};

struct Routes {
  Tensor experts;  ///< i32 [tokens, top_k], best first
  Tensor gates;    ///< f32 [tokens, top_k]
};

/// The tokens' choices as rows, sorted by expert and then by token.
struct ExpertOrder {
  Tensor offsets;  ///< i32, experts + 1: where each expert's rows begin
  Tensor tokens;   ///< i32, tokens * top_k: each row's token
  Tensor rows;     ///< i32 [tokens, top_k]: each choice's row
};

/// Optional activations that are added to a result in this order, with a rounding after each.
struct Addends {
  Tensor first;
  Tensor second;
};

/// Figures of softmax(logits / temperature), each an f32 for every row of logits.
struct TokenScores {
  Tensor logprobs;  ///< of the row's token
  Tensor entropies;
  Tensor log_sum_exp;
};

struct ScoredLogits {
  Tensor logits;        ///< f32 [rows, vocabulary]
  Tensor tokens;        ///< i32, rows
  Tensor temperatures;  ///< f32, rows; positive
};

constexpr int64_t kMostTopTokens = 1024;

/// KL(p ‖ q), with p = softmax(targets / temperature) and q = softmax(logits / temperature).
struct Divergence {
  Tensor targets;  ///< f32 [rows, vocabulary]
  Tensor logits;   ///< the same
  float temperature = 1;
  float gradient_scale = 1;
};

/// One entry a row of logits. The filters apply after temperature, in this order, each to what the
/// one before left (renormalized). A token tied with the last one kept is kept too.
struct Sampling {
  Tensor temperatures;  ///< f32; zero takes the largest logit, the lowest index among ties
  Tensor top_k;         ///< i32; zero keeps all
  Tensor top_p;         ///< f32; keeps the fewest likeliest tokens whose mass reaches it
  Tensor min_p;         ///< f32; keeps tokens at least this fraction as likely as the best
  Tensor uniforms;      ///< f32 in [0, 1): the point of the kept mass, in token order, to pick
};

/// One decoupled-weight-decay Adam step on one tensor, as torch.optim.AdamW takes it.
struct AdamUpdate {
  Tensor master;             ///< f32
  Tensor gradient;           ///< f32
  Tensor mean;               ///< f32, or bf16 that is rounded at random: see rounded_moments.h
  Tensor variance;           ///< the same
  Tensor rounded;            ///< optional, bf16: receives the new master
  float gradient_scale = 1;  ///< multiplies the gradient first
  float learning_rate = 0;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;
  float weight_decay = 0;
  float mean_correction = 1;      ///< 1 - beta1^step
  float variance_correction = 1;  ///< 1 - beta2^step
  uint64_t rounding_seed = 0;
};

}  // namespace nybble
