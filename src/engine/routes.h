#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "comm/layout.h"
#include "models/config.h"
#include "nn/observer.h"

namespace nybble {

/// Keeps the experts and the keys that one forward pass chose. All of its rows must be outputs.
class RouteRecorder final : public Observer {
 public:
  void experts(const Context& ctx, size_t block, const Routing& routing,
               const Tensor& outputs) override;
  void selection(const Context& ctx, size_t block, const Tensor& selection) override;

  /// After a pass of `rows` rows on the ranks of a tensor group, each of which saw only its own.
  void gather(const Communicator& group, int64_t rows);
  /// Waits for the pass. `copy` needs that.
  void read(Backend& backend);
  /// Copies a run of rows to `routes` [positions, mixture layers, top_k], which grows to hold them.
  void copy(int64_t first_row, int64_t rows, int64_t first_position,
            std::vector<int32_t>& routes) const;
  /// The same for `keys` [positions, layers, index_topk]. A layer with no indexer repeats the last
  /// one's choice.
  void copy_keys(Backend& backend, const ModelConfig& config, int64_t first_row, int64_t rows,
                 int64_t first_position, std::vector<int32_t>& keys) const;

 private:
  std::vector<Tensor> layers_;
  std::vector<std::vector<int32_t>> choices_;
  std::map<size_t, Tensor> selections_;  ///< by layer; none while every token sees all its keys
};

/// How many experts, and how many keys, are reported for each token.
int64_t routes_per_token(const ModelConfig& config);
int64_t keys_per_token(const ModelConfig& config);

}  // namespace nybble
