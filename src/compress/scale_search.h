#pragma once

#include <cstdint>
#include <span>

namespace nybble {

/// Moves each block's E4M3 scale, from the one that its largest weight sets, to the nearby one
/// that rounds the block with the least squared error. `values` holds 16 weights for each scale.
void search_block_scales(std::span<const float> values, float global_scale,
                         std::span<uint8_t> scales);

}  // namespace nybble
