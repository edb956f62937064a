#pragma once

// The plain products within a call: an expert's, a head's, or the only one.

#include <vector>

#include "backend/arguments.h"
#include "backend/cpu/support.h"

namespace nybble::cpu {

struct Part {
  int64_t matrix = 0;
  Range tokens;
  int64_t head = 0;
};

/// Where a part lies in a weight and in the tensors that meet it.
struct Placement {
  Range weight_rows;
  int64_t in_col = 0;   ///< its first column in the tensor that meets the weight's columns
  int64_t out_col = 0;  ///< and in the one that meets the weight's rows
};

inline Placement place(int64_t head, const HeadSplit& heads, Shape weight) {
  if (heads.count == 0) {
    return {{0, weight.rows}};
  }
  return {{head * heads.stride + heads.offset, heads.size}, head * weight.cols, head * heads.size};
}

/// The call's parts that have tokens, cut evenly to at most `most_tokens`, a multiple of `tile`.
/// The list lasts until this thread's next call.
const std::vector<Part>& list_parts(const Product& product, int64_t tokens, int64_t most_tokens,
                                    int64_t tile);

}  // namespace nybble::cpu
