#include "engine/routes.h"

#include <algorithm>
#include <numeric>

namespace nybble {

void RouteRecorder::experts(const Context& /*ctx*/, size_t /*block*/, const Routing& routing,
                            const Tensor& /*outputs*/) {
  layers_.push_back(routing.experts);
}

void RouteRecorder::selection(const Context& /*ctx*/, size_t block, const Tensor& selection) {
  selections_[block] = selection;
}

void RouteRecorder::gather(const Communicator& group, int64_t rows) {
  const std::vector<int64_t> counts = even_counts(rows, group.size());
  for (Tensor& layer : layers_) {
    layer = group.all_gather(layer, counts);
  }
  for (auto& [layer, selection] : selections_) {
    selection = group.all_gather(selection, counts);
  }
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

void RouteRecorder::copy_keys(Backend& backend, const ModelConfig& config, int64_t first_row,
                              int64_t rows, int64_t first_position,
                              std::vector<int32_t>& keys) const {
  const int64_t top_k = config.indexer.value().top_k;
  const int64_t width = keys_per_token(config);
  keys.resize(std::max(std::ssize(keys), (first_position + rows) * width));

  std::vector<int32_t> chosen(rows * top_k, -1);
  for (int64_t row = 0; row < rows; ++row) {
    const auto first = chosen.begin() + row * top_k;
    std::iota(first, first + std::min(first_position + row + 1, top_k), 0);
  }
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (const auto found = selections_.find(layer); found != selections_.end()) {
      chosen = backend.download<int32_t>(found->second.row_range(first_row, rows));
    }
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(chosen.begin() + row * top_k, top_k,
                  keys.begin() + (first_position + row) * width + layer * top_k);
    }
  }
}

int64_t routes_per_token(const ModelConfig& config) {
  return std::ranges::count(config.mixture.layers, true) * config.mixture.rule.top_k;
}

int64_t keys_per_token(const ModelConfig& config) {
  return config.indexer ? config.layers * config.indexer->top_k : 0;
}

}  // namespace nybble
