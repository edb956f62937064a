#include "engine/page_pool.h"

#include <cstring>

#include "core/error.h"

namespace nybble {
namespace {

/// The whole content and not a hash of it: a collision would be a silently wrong answer.
std::string key_of(PagePool::Prefix before, std::span<const int32_t> tokens) {
  std::string key(sizeof(before) + tokens.size_bytes(), '\0');
  std::memcpy(key.data(), &before, sizeof(before));
  std::memcpy(key.data() + sizeof(before), tokens.data(), tokens.size_bytes());
  return key;
}

}  // namespace

PagePool::PagePool(int64_t pages) : pages_(pages) {
  for (int32_t page = 0; page < pages; ++page) {
    pages_[page].idle_place = idle_.insert(idle_.end(), page);
  }
}

int32_t PagePool::allocate() {
  require(!idle_.empty(), "the KV cache has no page left");
  const int32_t index = idle_.front();
  idle_.pop_front();
  Page& page = pages_[index];
  published_.erase(page.key);
  page.key.clear();
  page.holders = 1;
  return index;
}

void PagePool::release(int32_t page) {
  Page& entry = pages_[page];
  if (--entry.holders == 0) {
    entry.idle_place = idle_.insert(entry.key.empty() ? idle_.begin() : idle_.end(), page);
  }
}

PagePool::Found PagePool::share(Prefix before, std::span<const int32_t> tokens) {
  const auto found = published_.find(key_of(before, tokens));
  if (found == published_.end()) {
    return {};
  }
  Page& page = pages_[found->second.page];
  if (page.holders++ == 0) {
    idle_.erase(page.idle_place);
  }
  return found->second;
}

PagePool::Prefix PagePool::publish(int32_t page, Prefix before, std::span<const int32_t> tokens) {
  const auto [place, fresh] = published_.try_emplace(key_of(before, tokens));
  if (fresh) {
    place->second = {page, ++last_prefix_};
    pages_[page].key = place->first;
  }
  return place->second.prefix;
}

}  // namespace nybble
