#include "engine/routes.h"

#include <algorithm>

namespace nybble {

void RouteRecorder::experts(const Context& /*ctx*/, size_t /*block*/, const Routing& routing,
                            const Tensor& /*outputs*/) {
  layers_.push_back(routing.experts);
}

void RouteRecorder::read(Backend& backend) {
  for (const Tensor& layer : layers_) {
    choices_.push_back(backend.download<int32_t>(layer));
  }
}

void RouteRecorder::copy(int64_t first_row, int64_t rows, int64_t first_position,
                         std::vector<int32_t>& routes) const {
  const int64_t top_k = layers_.front().cols();
  const int64_t width = std::ssize(layers_) * top_k;
  routes.resize(std::max(std::ssize(routes), (first_position + rows) * width));
  auto to = routes.begin() + first_position * width;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    for (const std::vector<int32_t>& layer : choices_) {
      to = std::copy_n(layer.begin() + row * top_k, top_k, to);
    }
  }
}

}  // namespace nybble
