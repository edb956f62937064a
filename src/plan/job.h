#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "autograd/offload.h"
#include "comm/layout.h"
#include "nn/adapter.h"
#include "train/adamw.h"

namespace nybble::plan {

/// `score` only runs a model forwards. It is checked at its start, and has no plan.
enum class JobKind : uint8_t { sft, rl, serve, score };

/// The form of one linear layer's adapter.
struct Factors {
  int64_t rank = 0;
  bool shared_a = false;  ///< by a layer's experts
  bool shared_b = false;
};

/// By module; a layer's first expert stands for all.
using AdapterForm = std::map<std::string, Factors>;

AdapterForm new_adapter_form(const TensorTable& table, const AdapterOptions& options);
AdapterForm saved_adapter_form(const TensorTable& table, const std::filesystem::path& folder);

/// What is to be done. Each sequence is a prompt, and a reply that is trained on or generated.
struct Job {
  JobKind kind = JobKind::sft;
  AdapterForm adapter;
  int64_t prompt_tokens = 0;
  int64_t reply_tokens = 0;
  int64_t samples = 1;  ///< replies to each prompt
  bool recompute = true;
  bool fp8_cache = false;

  bool trains() const { return kind == JobKind::sft || kind == JobKind::rl; }
  bool generates() const { return kind == JobKind::rl || kind == JobKind::serve; }
  int64_t length() const { return prompt_tokens + reply_tokens; }
};

/// How it is done.
struct Setup {
  Layout layout{1, 1, 1};
  int ranks = 1;
  int64_t sequences = 1;     ///< in a step, over all replicas
  int64_t batch_tokens = 0;  ///< in a micro-batch; for a server, in a step
  MomentStorage moments = MomentStorage::f32;
  Offload offload;
  std::optional<int64_t> weight_memory;  ///< on each device; absent if the weights are resident
  int64_t pinned_weights = 0;            ///< of each rank; the rest come from the files
  int64_t sweep_tokens = 0;              ///< zero unless work goes layer by layer
  int64_t cache_tokens = 0;              ///< of each replica

  int64_t replicas() const { return ranks / layout.tp; }
  int64_t own_sequences() const { return ceil_div(sequences, replicas()); }
};

/// Sequences of one length, going through one replica together.
struct Pass {
  int64_t sequences = 1;
  int64_t tokens = 0;   ///< of each
  int64_t cached = 0;   ///< tokens of each that are in the cache already
  int64_t outputs = 0;  ///< tokens of each that need the last MLP and the head

  int64_t rows() const { return sequences * tokens; }
  int64_t output_rows() const { return sequences * outputs; }
  int64_t keys() const { return cached + tokens; }
};

/// The fullest micro-batch of a training step.
Pass micro_batch(const Job& job, const Setup& setup);
/// The most tokens in one step of the job's engine.
int64_t engine_step_tokens(const Job& job, const Setup& setup);
/// The sequences that one replica's engine runs at once, if its cache allows.
int64_t running_sequences(const Job& job, const Setup& setup);

}  // namespace nybble::plan
