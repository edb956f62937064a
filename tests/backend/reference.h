#pragma once

// What the kernels in backend.h compute, as plain loops in double precision. Nothing here calls
// the library's own arithmetic.

#include <vector>

#include "backend/arguments.h"
#include "backend/table.h"

namespace nybble::kernel_test::reference {

double e2m1(int code);
double e4m3(int byte);

/// Product, with its offsets on the host.
struct Form {
  bool transposed = false;
  float scale = 1;
  bool accumulate = false;
  Indices offsets;
  HeadSplit heads;
};

/// `y` gives the output's shape, and its old values.
Table matmul(const Table& x, const std::vector<Table>& weights, const Form& form, Table y);
Table matmul_weight_gradient(const Table& x, const Table& dy, const Form& form, Table dw);
/// Adds row i of x to row rows[i] of `sums`.
Table add_rows(const Table& x, const Indices& rows, Table sums);

struct NormGradients {
  Table dx;
  Table dgain;
};

Table rms_norm(const Table& x, const Table& gain, double epsilon);
NormGradients rms_norm_gradient(const Table& x, const Table& gain, double epsilon, const Table& dy,
                                Table dgain);
Table layer_norm(const Table& x, const Table& gain, const Table& bias, double epsilon);

struct Swiglu {
  Table y;
  Table dgate;
  Table dup;
};

Swiglu swiglu(const Table& gate, const Table& up, const Table& dy);

Table rope_angles(const Indices& positions, const Table& frequencies, double magnitude);
Table rope(const Table& x, const Table& angles, const Rotation& rotation);

/// A sequence of `length` tokens, of which those in [begin, end) are this batch's queries.
struct Sequence {
  int length = 0;
  int begin = 0;
  int end = length;
};

/// Tables of tokens hold whole sequences, one after another. These are the queries' rows.
Indices query_rows(const std::vector<Sequence>& batch);

struct AttentionShape {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  bool latent = false;
};

struct AttentionInputs {
  AttentionShape shape;
  float scale = 1;
  Table queries;
  Table keys;
  Table values;     ///< empty if latent
  Table selection;  ///< may be empty
};

struct AttentionResults {
  Table values;  ///< this and the next hold only the queries' rows
  Table log_sum_exp;
  Table dqueries;
  Table dkeys;
  Table dvalues;
};

/// What the backward pass is given. The output is as the forward pass rounded it.
struct Upstream {
  Table output;
  Table doutput;
};

/// Also the gradients, unless `upstream` is empty.
AttentionResults attend(const AttentionInputs& inputs, const std::vector<Sequence>& batch,
                        const Upstream& upstream);
Table select_keys(const Table& queries, const Table& weights, const Table& keys,
                  const std::vector<Sequence>& batch, int64_t top_k);

/// `bias` may be empty.
Table choose_experts(const Table& logits, const Table& bias, const RouterRule& rule);
Table gates(const Table& logits, const RouterRule& rule, const Table& experts);
/// By central differences of `gates`.
Table route_gradient(Table logits, const RouterRule& rule, const Table& experts,
                     const Table& dgates);

struct Order {
  Indices offsets;
  Indices tokens;
  Table rows;
};

Order sort_by_expert(const Table& experts, int64_t count);

struct Combination {
  Table y;
  Table dx;
  Table dgates;
};

Combination combine(const Table& x, const Table& rows, const Table& gates, const Table& dy);

struct Scores {
  Table logprobs;
  Table entropies;
  Table log_sum_exp;
  Table dlogits;
};

Scores score_tokens(const Table& logits, const Indices& tokens, const Table& temperatures,
                    const Table& dlogprobs, const Table& dentropies);

struct Filters {
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
};

/// Each token's chance of being sampled.
std::vector<double> sampling_distribution(const std::vector<double>& logits,
                                          const Filters& filters);

struct AdamState {
  Table master;
  Table mean;
  Table variance;
};

/// Takes only the constants from `update`.
AdamState adamw(AdamState state, const Table& gradient, const AdamUpdate& update);

}  // namespace nybble::kernel_test::reference
