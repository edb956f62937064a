#include "backend/cpu/parts.h"

namespace nybble::cpu {

const std::vector<Part>& list_parts(const Product& product, int64_t tokens, int64_t most_tokens,
                                    int64_t tile) {
  thread_local std::vector<Part> parts;
  parts.clear();
  const auto add = [&](Part part) {
    const Range all = part.tokens;
    if (all.size == 0) {
      return;
    }
    const int64_t size = round_up(ceil_div(all.size, ceil_div(all.size, most_tokens)), tile);
    for (int64_t done = 0; done < all.size; done += size) {
      part.tokens = {all.begin + done, std::min(size, all.size - done)};
      parts.push_back(part);
    }
  };
  if (product.expert_offsets) {
    const auto* offsets = product.expert_offsets.data<int32_t>();
    for (int64_t e = 0; e + 1 < product.expert_offsets.size(); ++e) {
      add({e, {offsets[e], offsets[e + 1] - offsets[e]}});
    }
  } else {
    for (int64_t head = 0; head < std::max<int64_t>(product.heads.count, 1); ++head) {
      add({0, {0, tokens}, head});
    }
  }
  return parts;
}

}  // namespace nybble::cpu
