#pragma once

#include <memory>

#include "nn/weight_layout.h"
#include "nn/weight_source.h"

namespace nybble {

/// A store that holds no more than its limits allow, and fetches the rest as layers need it, with
/// the bits of resident weights. Null if the device's limit has room for all of them.
/// The back end and the table must outlive it.
std::unique_ptr<WeightStore> stream_weights(Backend& backend, const TensorTable& table,
                                            std::unique_ptr<WeightSource> source,
                                            const WeightLimits& limits);

/// A checkpoint's frozen weights: resident if they fit, and else streamed.
std::unique_ptr<WeightStore> load_within(Backend& backend, const Checkpoint& checkpoint,
                                         const TensorTable& table, const WeightLimits& limits);

/// What a store has fetched so far. Both are zero unless it streams.
struct WeightTraffic {
  int64_t from_host = 0;
  int64_t from_files = 0;
};

WeightTraffic traffic_of(const WeightStore& weights);

}  // namespace nybble
