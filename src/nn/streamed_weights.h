#pragma once

#include <memory>

#include "nn/courier.h"

namespace nybble {

/// A store that holds no more than its limits allow, and fetches the rest as layers need it, with
/// the bits of resident weights. Null if the device's limit has room for all of them.
/// The back end and the table must outlive it.
std::unique_ptr<WeightStore> stream_weights(Backend& backend, const TensorTable& table,
                                            std::unique_ptr<WeightSource> source,
                                            const WeightLimits& limits);

/// Whether the device's limit has room for all of the table's tensors.
bool fit_resident(Backend& backend, const TensorTable& table, const WeightSource& source,
                  const WeightLimits& limits);

/// A checkpoint's frozen weights: resident if they fit, and else streamed.
std::unique_ptr<WeightStore> load_within(Backend& backend, const Checkpoint& checkpoint,
                                         const TensorTable& table, const WeightLimits& limits);

/// All zero unless the store streams.
WeightTraffic traffic_of(const WeightStore& weights);

}  // namespace nybble
