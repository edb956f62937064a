#pragma once

#include "format/scratch.h"
#include "models/random_checkpoint.h"

namespace nybble::scratch {

/// Layer 0 is dense, layer 1 shares its indexer, and layer 12 would be the prediction layer.
constexpr const char* kSmallGlm = R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 12,
  "num_nextn_predict_layers": 1, "vocab_size": 37, "hidden_size": 32, "intermediate_size": 48,
  "num_attention_heads": 2, "first_k_dense_replace": 1, "n_routed_experts": 3,
  "num_experts_per_tok": 2, "moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "index_n_heads": 3,
  "index_head_dim": 16, "index_topk_pattern": "FSFFFFFFFFFF"})";

constexpr const char* kSmallLlama = R"({"model_type": "llama", "num_hidden_layers": 2,
  "vocab_size": 37, "hidden_size": 128, "intermediate_size": 768, "num_attention_heads": 2,
  "tie_word_embeddings": true})";

inline void put_model(const fs::path& folder, const char* config, uint64_t seed = 0) {
  put(folder / "config.json", config);
  write_random_checkpoint(folder, seed);
}

}  // namespace nybble::scratch
