#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <string_view>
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

  /// What a page holds.
  struct Content {
    std::string_view space;  ///< sequences of different spaces share nothing
    Prefix before = kEmptyPrefix;
    std::span<const int32_t> tokens;
  };

  struct Found {
    int32_t page = -1;  ///< negative: none
    Prefix prefix = kEmptyPrefix;
  };

  explicit PagePool(int64_t pages) : capacity_(pages) {}

  /// The pages that nobody holds.
  int64_t available() const { return capacity_ - std::ssize(pages_) + std::ssize(idle_); }

  /// Takes an available page: an unpublished one, or else the one idle for longest.
  int32_t allocate();
  /// Takes one more hold on a page that `find` gave.
  void hold(int32_t page);
  void release(int32_t page);

  Found find(const Content& content) const;

  /// Offers a held page for sharing, and returns the prefix that ends with it.
  Prefix publish(int32_t page, const Content& content);
  void unpublish_all();

  /// Fails unless the pool is consistent, and `holds` lists each page once for each of its holders.
  void check(std::span<const int32_t> holds) const;

 private:
  struct Page {
    int32_t holders = 0;
    std::string key;  ///< empty unless published
    std::list<int32_t>::iterator idle_place;
  };

  int64_t capacity_;
  std::vector<Page> pages_;  ///< those ever used
  std::list<int32_t> idle_;  ///< the next to be allocated first
  std::unordered_map<std::string, Found> published_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace nybble
