#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "comm/communicator.h"

namespace nybble {

/// How ranks divide a model: see docs/reference/parallel.md. Ranks beyond those that a part is
/// cut among hold copies of it, and take other sequences.
struct Layout {
  int tp = 1;   ///< attention, dense and shared MLPs, the embedding and the head
  int ep = 0;   ///< a layer's routed experts; zero: as `fit_layout` chooses
  int etp = 0;  ///< each routed expert's width; zero likewise

  /// A job has a multiple of this many.
  int fewest_ranks() const;
  bool operator==(const Layout&) const = default;
};

/// As flags: "--tp 4 --ep 4 --etp 2".
std::ostream& operator<<(std::ostream& out, const Layout& layout);

/// One rank's groups under a layout that has no zeros.
struct Shard {
  Shard() = default;
  Shard(const Communicator& ranks, const Layout& layout);

  bool alone() const { return ranks.size() == 1; }

  Layout layout{1, 1, 1};
  Communicator ranks;
  Communicator tensor;    ///< `tp` consecutive ranks, which share a batch: one replica
  Communicator replicas;  ///< those with this rank's place in their tensor groups
  Communicator experts;   ///< `ep` runs of `etp` consecutive ranks, which hold every expert once
};

struct Interval {
  int64_t begin = 0;
  int64_t count = 0;

  int64_t end() const { return begin + count; }
  bool holds(int64_t index) const { return index >= begin && index < end(); }
  bool operator==(const Interval&) const = default;
};

/// Part `index` of `total` in `parts`, cut at multiples of `unit`. The first parts are the larger.
Interval even_part(int64_t total, int parts, int index, int64_t unit = 1);
/// The size of each.
std::vector<int64_t> even_counts(int64_t total, int parts, int64_t unit = 1);

}  // namespace nybble
