#include "comm/layout.h"

#include <algorithm>
#include <numeric>
#include <ostream>

#include "core/error.h"

namespace nybble {
namespace {

Communicator strided(const Communicator& ranks, int first, int count, int stride) {
  std::vector<int> members(count);
  for (int index = 0; index < count; ++index) {
    members[index] = first + index * stride;
  }
  return ranks.split(members);
}

Communicator own_run(const Communicator& ranks, int length) {
  return strided(ranks, ranks.rank() / length * length, length, 1);
}

}  // namespace

int Layout::fewest_ranks() const {
  constexpr int kMost = 1024;
  require(tp > 0 && ep >= 0 && etp >= 0 && std::max({tp, ep, etp}) <= kMost,
          "--tp, --ep and --etp must each be from 1 to ", kMost, ", and the layout is ", *this);
  return std::lcm(tp, std::max(ep, 1) * std::max(etp, 1));
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  out << "--tp " << layout.tp;
  if (layout.ep != 0) {
    out << " --ep " << layout.ep;
  }
  if (layout.etp != 0) {
    out << " --etp " << layout.etp;
  }
  return out;
}

Shard::Shard(const Communicator& ranks, const Layout& layout)
    : layout(layout),
      ranks(ranks),
      tensor(own_run(ranks, layout.tp)),
      replicas(strided(ranks, ranks.rank() % layout.tp, ranks.size() / layout.tp, layout.tp)),
      experts(own_run(ranks, layout.ep * layout.etp)) {}

Interval even_part(int64_t total, int parts, int index, int64_t unit) {
  const int64_t units = ceil_div(total, unit);
  const auto boundary = [&](int64_t part) {
    return std::min(total, unit * (part * (units / parts) + std::min(part, units % parts)));
  };
  return {boundary(index), boundary(index + 1) - boundary(index)};
}

std::vector<int64_t> even_counts(int64_t total, int parts, int64_t unit) {
  std::vector<int64_t> counts(parts);
  for (int index = 0; index < parts; ++index) {
    counts[index] = even_part(total, parts, index, unit).count;
  }
  return counts;
}

}  // namespace nybble
