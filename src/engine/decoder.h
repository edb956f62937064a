#pragma once

#include <cstdint>
#include <list>
#include <span>

#include "engine/speculator.h"
#include "engine/step.h"

namespace nybble {

/// Runs the steps that only decode. Such steps differ little, so each shape of step keeps its batch
/// in one place, and the back end may replay its kernels.
class Decoder {
 public:
  /// These must outlive it. `speculator` may be null.
  Decoder(const Model& model, const KvCache& cache, const Speculator* speculator)
      : model_(&model), cache_(&cache), speculator_(speculator) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// For each of the step's rows, valid until the next call. `source` is for Step::pack.
  Tensor logits(const Step& step, const Tensor& source);
  /// Speculator::propose for the step that ran last, valid until the next call.
  Tensor drafts(std::span<const DraftSource> sources);

  /// Drops the shapes that involve the adapter. This must come before its end.
  void forget(const Adapter* adapter);
  void forget_all() { shapes_.clear(); }

 private:
  struct Kept {
    Step::Shape shape;
    int64_t rows = 0;
    Batch batch;
    Tensor hidden;  ///< for the drafter
    Speculator::Inputs draft_inputs;
    Backend::Pass pass;
    Backend::Pass draft_pass;
  };

  Kept& find(const Step& step);

  const Model* model_;
  const KvCache* cache_;
  const Speculator* speculator_;
  std::list<Kept> shapes_;  ///< the latest first
};

}  // namespace nybble
