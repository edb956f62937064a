#include "engine/page_pool.h"

#include <cstring>

#include "core/error.h"

namespace nybble {
namespace {

/// The whole content and not a hash of it: a collision would be a silently wrong answer.
std::string key_of(const PagePool::Content& content) {
  const auto& [space, before, tokens] = content;
  std::string key(sizeof(before) + tokens.size_bytes(), '\0');
  std::memcpy(key.data(), &before, sizeof(before));
  std::memcpy(key.data() + sizeof(before), tokens.data(), tokens.size_bytes());
  if (before == PagePool::kEmptyPrefix) {
    key += space;
  }
  return key;
}

}  // namespace

int32_t PagePool::allocate() {
  require(available() > 0, "the KV cache has no page left");
  const bool reusable = !idle_.empty() && pages_[idle_.front()].key.empty();
  if (!reusable && std::ssize(pages_) < capacity_) {
    pages_.push_back({.holders = 1});
    return static_cast<int32_t>(pages_.size() - 1);
  }
  const int32_t index = idle_.front();
  hold(index);
  published_.erase(pages_[index].key);
  pages_[index].key.clear();
  return index;
}

void PagePool::hold(int32_t page) {
  Page& entry = pages_[page];
  if (entry.holders++ == 0) {
    idle_.erase(entry.idle_place);
  }
}

void PagePool::release(int32_t page) {
  Page& entry = pages_[page];
  if (--entry.holders == 0) {
    entry.idle_place = idle_.insert(entry.key.empty() ? idle_.begin() : idle_.end(), page);
  }
}

PagePool::Found PagePool::find(const Content& content) const {
  const auto found = published_.find(key_of(content));
  return found == published_.end() ? Found() : found->second;
}

PagePool::Prefix PagePool::publish(int32_t page, const Content& content) {
  const auto [place, fresh] = published_.try_emplace(key_of(content));
  if (fresh) {
    place->second = {page, ++last_prefix_};
    pages_[page].key = place->first;
  }
  return place->second.prefix;
}

void PagePool::unpublish_all() {
  for (const auto& [key, found] : published_) {
    pages_[found.page].key.clear();
  }
  published_.clear();
}

void PagePool::check(std::span<const int32_t> holds) const {
  std::vector<int32_t> holders(pages_.size());
  std::vector<int32_t> listings(pages_.size());
  for (const int32_t page : holds) {
    ++holders.at(page);
  }
  for (const int32_t page : idle_) {
    ++listings.at(page);
  }
  size_t keys = 0;
  for (int32_t index = 0; index < std::ssize(pages_); ++index) {
    const Page& page = pages_[index];
    require(page.holders == holders[index], "page ", index, " of the KV cache counts ",
            page.holders, " holders, and ", holders[index], " sequences have it");
    require(listings[index] == (page.holders == 0 ? 1 : 0), "page ", index, " of the KV cache has ",
            page.holders, " holders, and is listed as idle ", listings[index], " times");
    if (!page.key.empty()) {
      const auto found = published_.find(page.key);
      require(found != published_.end() && found->second.page == index, "page ", index,
              " of the KV cache is not found by its prefix");
      ++keys;
    }
  }
  require(keys == published_.size(), "the prefix cache has ", published_.size(), " entries for ",
          keys, " pages");
}

}  // namespace nybble
