#pragma once

#include <filesystem>

#include "core/thread_pool.h"
#include "format/region.h"

namespace nybble {

/// The [rows, cols] of weights that share a scale in block-scaled FP8, as `folder`'s config.json
/// gives it in DeepSeek's or compressed-tensors' spelling. By default 128 by 128.
Shape configured_fp8_block(const std::filesystem::path& folder);

/// The weights that share each of `scales`: all, a row, or a `configured` block. An error if the
/// scales fit none of these.
Shape fp8_block_of(const StoredTensor& weight, const StoredTensor& scales, Shape configured);

/// Each of the region's weights times its block's scale, in the matrix's encoding: BF16 or F32. The
/// result owns its memory.
HostMatrix widen_fp8(const StoredMatrix& stored, const Region& region, ThreadPool* threads);

}  // namespace nybble
