#pragma once

#include <cstdint>
#include <list>
#include <span>

#include "models/model.h"

namespace nybble {

/// Runs the steps in which every sequence has one new token. Such steps differ little, so each
/// shape of step keeps its batch in one place, and the back end may replay its kernels.
class Decoder {
 public:
  /// These must outlive it. `adapter` may be null, and its values may change.
  Decoder(const Model& model, const Adapter* adapter, const KvCache& cache)
      : model_(&model), adapter_(adapter), cache_(&cache) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const Adapter* adapter() const { return adapter_; }

  /// A row for each segment, valid until the next call.
  Tensor logits(std::span<const Segment> segments);

 private:
  struct Step {
    int64_t sequences = 0;
    int64_t max_keys = 0;
    Batch batch;
    Backend::Pass pass;
  };

  Step& find_step(int64_t sequences, int64_t max_keys);

  const Model* model_;
  const Adapter* adapter_;
  const KvCache* cache_;
  std::list<Step> steps_;  ///< the latest first
};

}  // namespace nybble
