#include "engine/page_pool.h"

#include <algorithm>
#include <optional>

#include "seeds.h"

namespace nybble {
namespace {

/// A pool beside a plain account of it, which names a page by all that leads up to it.
class AuditedPool {
 public:
  /// The number of a space, and then a token for each page.
  using Path = std::vector<int32_t>;

  explicit AuditedPool(int pages) : pool_(pages), pages_(pages) {}

  /// Takes what is cached of `path`, and computes as much more as there is room for.
  std::vector<int32_t> take(const Path& path, bool publishes) {
    const std::string space(path.front(), 'x');
    std::vector<int32_t> held;
    PagePool::Prefix before = PagePool::kEmptyPrefix;
    int64_t parent = -1 - path.front();
    for (auto token = path.begin() + 1; token != path.end(); ++token) {
      const PagePool::Content content{space, before, {&*token, 1}};
      const Entry entry{parent, *token};
      const PagePool::Found found = pool_.find(content);
      EXPECT_EQ(found.page, page_of(entry));
      if (found.page >= 0) {
        pool_.hold(found.page);
        held.push_back(found.page);
        before = found.prefix;
        EXPECT_EQ(pages_.at(found.page).contents, Path(path.begin(), token + 1));
        ++hits_;
      } else if (pool_.available() > 0) {
        held.push_back(allocate());
        pages_.at(held.back()).contents.assign(path.begin(), token + 1);
        if (publishes) {
          before = pool_.publish(held.back(), content);
          pages_[held.back()].entry = entry;
          EXPECT_EQ(pool_.publish(held.back(), content), before);
        }
        pages_[held.back()].filled = ++clock_;
      } else {
        EXPECT_THROW(pool_.allocate(), Error);
        break;
      }
      Page& page = pages_[held.back()];
      ++page.holders;
      holds_.push_back(held.back());
      parent = page.filled;
      if (!page.entry) {
        break;
      }
    }
    return held;
  }

  void release(int32_t page) {
    pool_.release(page);
    --pages_[page].holders;
    pages_[page].released = ++clock_;
    holds_.erase(std::ranges::find(holds_, page));
  }

  void flush() {
    pool_.unpublish_all();
    for (Page& page : pages_) {
      page.entry.reset();
    }
  }

  void check() const {
    pool_.check(holds_);
    EXPECT_EQ(pool_.available(), std::ranges::count(pages_, 0, &Page::holders));
  }

  int64_t hits() const { return hits_; }
  int64_t evictions() const { return evictions_; }

 private:
  /// When the page before was filled (or the space, below zero), and the page's own token.
  using Entry = std::pair<int64_t, int32_t>;

  struct Page {
    Path contents;
    std::optional<Entry> entry;
    int holders = 0;
    int64_t filled = 0;
    int64_t released = 0;
  };

  int32_t page_of(const Entry& entry) const {
    const auto found = std::ranges::find(pages_, std::optional(entry), &Page::entry);
    return found == pages_.end() ? -1 : static_cast<int32_t>(found - pages_.begin());
  }

  /// A cached page goes only if every idle page is cached, and none has been idle for longer.
  int32_t allocate() {
    const int32_t index = pool_.allocate();
    Page& taken = pages_.at(index);
    EXPECT_EQ(taken.holders, 0);
    for (const Page& other : pages_) {
      if (taken.entry && other.holders == 0) {
        EXPECT_TRUE(other.entry && other.released >= taken.released);
      }
    }
    evictions_ += taken.entry ? 1 : 0;
    taken.entry.reset();
    return index;
  }

  PagePool pool_;
  std::vector<Page> pages_;
  std::vector<int32_t> holds_;
  int64_t clock_ = 0;
  int64_t hits_ = 0;
  int64_t evictions_ = 0;
};

TEST(PagePool, FindsExactlyWhatIsCachedAndEvictsTheLeastRecentlyUsed) {
  int64_t hits = 0;
  int64_t evictions = 0;
  for_seeds(100, [&](Random& random) {
    AuditedPool pool(random.between(1, 24));
    std::vector<int32_t> held;
    for (int turn = 0; turn < 100; ++turn) {
      AuditedPool::Path path(random.between(2, 6));
      std::ranges::generate(path, [&] { return chance(random, 3) ? 1 : 0; });
      const std::vector<int32_t> taken = pool.take(path, !chance(random, 8));
      held.insert(held.end(), taken.begin(), taken.end());
      // In any order, so that a prefix may lose its start before its end.
      while (!held.empty() && !chance(random, 5)) {
        const auto page = held.begin() + random.between(0, static_cast<int>(held.size()) - 1);
        pool.release(*page);
        held.erase(page);
      }
      if (chance(random, 40)) {
        pool.flush();
      }
      pool.check();
    }
    hits += pool.hits();
    evictions += pool.evictions();
  });
  EXPECT_GT(hits, 1000);
  EXPECT_GT(evictions, 1000);
}

TEST(PagePool, ItsCheckFindsALeak) {
  PagePool pool(4);
  const std::vector<int32_t> holds{pool.allocate()};
  pool.check(holds);
  pool.allocate();
  EXPECT_THROW(pool.check(holds), Error);
}

}  // namespace
}  // namespace nybble
