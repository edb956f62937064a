#pragma once

#include <cstdint>
#include <vector>

#include "nn/observer.h"

namespace nybble {

/// Keeps the experts that one forward pass chose. All of its rows must be outputs.
class RouteRecorder final : public Observer {
 public:
  void experts(const Context& ctx, size_t block, const Routing& routing,
               const Tensor& outputs) override;

  /// Waits for the pass. `copy` needs that.
  void read(Backend& backend);
  /// Copies a run of rows to `routes` [positions, mixture layers, top_k], which grows to hold them.
  void copy(int64_t first_row, int64_t rows, int64_t first_position,
            std::vector<int32_t>& routes) const;

 private:
  std::vector<Tensor> layers_;
  std::vector<std::vector<int32_t>> choices_;
};

}  // namespace nybble
