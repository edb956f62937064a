#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "nn/tensor_table.h"

namespace nybble {

class ShardWriter;
struct TensorHeader;

/// BF16, but F32 for a router's selection bias, whose values BF16 cannot tell apart.
const char* stored_dtype(const std::string& tensor);

/// Appends a whole tensor, in its header's type: one of those two.
void append_floats(const TensorHeader& header, const std::vector<float>& values,
                   ShardWriter& writer);

/// Writes the weights of `table` into a folder that has none, asking for one tensor's values at a
/// time.
void write_checkpoint(const std::filesystem::path& folder, const TensorTable& table,
                      const std::function<std::vector<float>(const BlockSpec&, const TensorSpec&,
                                                             int64_t expert)>& values);

/// Adds an untrained model's weights to a folder that holds a config.json: normal matrices with
/// its initializer_range, gains of one and biases of zero. They depend on the seed alone.
/// With `prediction_layer`, they include the first prediction layer that the config declares.
void write_random_checkpoint(const std::filesystem::path& folder, uint64_t seed = 0,
                             bool prediction_layer = false);

}  // namespace nybble
