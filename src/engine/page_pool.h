#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace nybble {

/// The pages of a KV cache, and the prefix cache over them. A full page is published under its
/// tokens and the prefix before it, and can be found that way until its space is needed.
class PagePool {
 public:
  /// Names a run of whole pages' tokens from position zero. Never reused, so that a page whose
  /// predecessor was evicted can no longer be reached.
  using Prefix = uint64_t;
  static constexpr Prefix kEmptyPrefix = 0;

  struct Found {
    int32_t page = -1;  ///< negative: none
    Prefix prefix = kEmptyPrefix;
  };

  explicit PagePool(int64_t pages);

  /// The pages that nobody holds.
  int64_t available() const { return std::ssize(idle_); }

  /// Takes an available page: an unpublished one, or else the one idle for longest.
  int32_t allocate();
  void release(int32_t page);

  /// Takes a hold on the page that continues `before` with `tokens`, if there is one.
  Found share(Prefix before, std::span<const int32_t> tokens);

  /// Offers a held page for sharing, and returns the prefix that ends with it.
  Prefix publish(int32_t page, Prefix before, std::span<const int32_t> tokens);

 private:
  struct Page {
    int32_t holders = 0;
    std::string key;  ///< empty unless published
    std::list<int32_t>::iterator idle_place;
  };

  std::vector<Page> pages_;
  std::list<int32_t> idle_;  ///< the next to be allocated first
  std::unordered_map<std::string, Found> published_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace nybble
