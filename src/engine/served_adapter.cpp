#include "engine/served_adapter.h"

#include <array>
#include <bit>
#include <vector>

#include "core/random.h"

namespace nybble {
namespace {

/// Guards against accidents, not against adapters that were made to collide.
class Digest {
 public:
  void add(uint64_t word) {
    ++words_;
    sums_[0] += random_bits(word, 2 * words_);
    sums_[1] += random_bits(word, 2 * words_ + 1);
  }

  std::string text() const { return str(std::hex, sums_[0], "-", sums_[1]); }

 private:
  uint64_t words_ = 0;
  std::array<uint64_t, 2> sums_{};
};

}  // namespace

std::string content_digest(const Adapter& adapter, const std::function<void()>& between) {
  Digest digest;
  const AdapterBase& base = adapter.base();
  for (size_t block = 0; block < base.table->blocks.size(); ++block) {
    for (const auto& [name, lora] : adapter.block(block)) {
      digest.add(named_seed(block, name));
      digest.add(std::bit_cast<uint32_t>(lora.scale));
    }
  }
  std::vector<uint64_t> words;
  for (const Parameter& parameter : adapter.parameters().all()) {
    words.assign(ceil_div(parameter.value.bytes(), int64_t{sizeof(uint64_t)}), 0);
    base.backend->read(parameter.value, words.data());
    digest.add(parameter.value.size());
    for (const uint64_t word : words) {
      digest.add(word);
    }
    between();
  }
  return digest.text();
}

}  // namespace nybble
