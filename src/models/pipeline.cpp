#include "models/pipeline.h"

#include <algorithm>
#include <numeric>

#include "backend/backend.h"

namespace nybble {
namespace {

/// The fewest stages of at most `most` layers, each beginning at one of `starts`.
std::vector<int64_t> fill_stages(const std::vector<int64_t>& starts, int64_t layers, int64_t most) {
  std::vector<int64_t> chosen = {0};
  for (size_t index = 1; index < starts.size(); ++index) {
    const int64_t end = index + 1 < starts.size() ? starts[index + 1] : layers;
    if (end - chosen.back() > most) {
      chosen.push_back(starts[index]);
    }
  }
  return chosen;
}

}  // namespace

std::vector<Interval> cut_into_stages(const ModelConfig& config, int stages) {
  std::vector<int64_t> starts;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (layer == 0 || !config.indexer || config.indexer->owners[layer]) {
      starts.push_back(layer);
    }
  }
  require(stages > 0 && stages <= std::ssize(starts), "--pp-size ", stages,
          " cannot work: the model's ", config.layers, " layers",
          std::ssize(starts) < config.layers ? " share indexers, and so" : "", " make at most ",
          starts.size(), " stages. One that can is --pp-size ", starts.size());

  int64_t most = ceil_div(config.layers, stages);
  while (std::ssize(fill_stages(starts, config.layers, most)) > stages) {
    ++most;
  }
  std::vector<int64_t> chosen = fill_stages(starts, config.layers, most);
  for (auto start = starts.rbegin(); std::ssize(chosen) < stages; ++start) {
    if (const auto place = std::ranges::lower_bound(chosen, *start);
        place == chosen.end() || *place != *start) {
      chosen.insert(place, *start);
    }
  }

  chosen.push_back(config.layers);
  std::vector<Interval> cuts(stages);
  for (int stage = 0; stage < stages; ++stage) {
    cuts[stage] = {chosen[stage], chosen[stage + 1] - chosen[stage]};
  }
  return cuts;
}

Pipeline::Pipeline(const ModelConfig& config, const Communicator& ranks, int stages)
    : everyone_(ranks) {
  const std::vector<Interval> cuts = cut_into_stages(config, stages);
  require(ranks.size() % stages == 0, ranks.size(), " ranks do not divide among ", stages,
          " stages");
  const int width = ranks.size() / stages;
  const int own = ranks.rank() / width;
  std::vector<int> members(width);
  std::iota(members.begin(), members.end(), own * width);
  stage_ = ranks.split(members);
  members.resize(stages);
  for (int stage = 0; stage < stages; ++stage) {
    members[stage] = stage * width + stage_.rank();
  }
  across_ = ranks.split(members);
  layers_ = cuts[own];
}

TensorTable Pipeline::held(TensorTable table) const {
  for (int64_t layer = 0; layer + 1 < std::ssize(table.blocks); ++layer) {
    if (!layers_.holds(layer)) {
      table.blocks[layer].tensors.clear();
    }
  }
  return table;
}

Tensor Pipeline::receive(DType dtype, Shape shape) const {
  return across_.receive(dtype, shape, across_.rank() - 1);
}

Tensor Pipeline::finish(const Tensor& result, Shape last) const {
  Tensor states = result;
  if (across_.rank() + 1 < stages()) {
    across_.send(result, across_.rank() + 1);
    states = across_.backend()->empty(result.dtype(), last);
  }
  across_.broadcast(states, stages() - 1);
  return states;
}

}  // namespace nybble
