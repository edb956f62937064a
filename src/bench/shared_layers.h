#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/slice.h"
#include "nn/weight_source.h"

namespace nybble::bench {

/// Random weights that are the same in every layer, so that the host needs room for only one.
/// Each layer's norms have their own random signs, which keeps the layers' effects, and so their
/// routing, independent. It is for one thread at a time: the host's limit must hold all that is
/// streamed.
class SharedLayers final : public WeightSource {
 public:
  /// These must outlive it.
  SharedLayers(const Slice& slice, Backend& backend, const RandomData& data, uint64_t seed)
      : slice_(slice), backend_(backend), data_(data), seed_(seed) {}

  Block load(const BlockSpec& spec) const override;
  Encoding encoding(const BlockSpec& block, const TensorSpec& tensor, int64_t index) const override;
  HostMatrix read(const BlockSpec& block, const TensorSpec& tensor, int64_t index) const override;

  std::string key(const BlockSpec& /*block*/, const TensorSpec& tensor) const override {
    return tensor.name;
  }

  /// The same weights, all on the device.
  std::unique_ptr<WeightStore> resident() const;

 private:
  std::vector<HostMatrix> draw(const TensorSpec& tensor) const;

  const Slice& slice_;
  Backend& backend_;
  const RandomData& data_;
  uint64_t seed_;
  mutable std::map<std::string, std::vector<HostMatrix>> on_host_;  ///< in place of files
};

}  // namespace nybble::bench
