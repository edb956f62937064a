#pragma once

#include <filesystem>
#include <vector>

#include "core/thread_pool.h"
#include "format/region.h"

namespace nybble {

/// The [rows, cols] of weights that share a scale in block-scaled FP8, as `folder`'s config.json
/// gives it in DeepSeek's or compressed-tensors' spelling. By default 128 by 128.
Shape configured_fp8_block(const std::filesystem::path& folder);

/// The weights that share each of `scales`: all, a row, or a `configured` block. An error if the
/// scales fit none of these.
Shape fp8_block_of(const StoredTensor& weight, const StoredTensor& scales, Shape configured);

/// From floats, or from the exponents of E8M0. One that is negative or not finite is an error.
std::vector<float> read_fp8_scales(const StoredTensor& tensor);

/// Of scales that are powers of two.
std::vector<uint8_t> e8m0_codes(const std::vector<float>& scales);

/// Each of the region's weights times its block's scale, in the matrix's encoding: BF16 or F32. The
/// result owns its memory.
HostMatrix widen_fp8(const StoredMatrix& stored, const Region& region, ThreadPool* threads);

}  // namespace nybble
