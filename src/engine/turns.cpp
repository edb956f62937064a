#include "engine/turns.h"

#include <algorithm>
#include <array>

namespace nybble {
namespace {

/// The adapters of a pass, by their places in the engine's list.
struct Wish {
  int32_t count = -1;  ///< negative for no pass
  std::array<int32_t, Adapters::kMost> places{};
  bool mixed = false;

  bool operator==(const Wish&) const = default;
};

struct Status {
  Wish wish;
  bool busy = false;
};

Wish wish_for(const Step::Shape& shape, std::span<const SharedAdapter> adapters) {
  Wish wish = {.count = 0, .mixed = shape.mixed};
  for (const Adapter* wanted : shape.adapters) {
    const auto found = std::ranges::find(
        adapters, wanted, [](const SharedAdapter& shared) { return shared->adapter.get(); });
    wish.places.at(wish.count++) = static_cast<int32_t>(found - adapters.begin());
  }
  return wish;
}

void run_empty(const Model& model, const KvCache& cache, std::span<const SharedAdapter> adapters,
               const Wish& wish) {
  std::vector<const Adapter*> list;
  list.reserve(wish.count);
  for (const int32_t place : std::span(wish.places).first(wish.count)) {
    list.push_back(adapters[place]->adapter.get());
  }
  const Batch batch = pack_batch(model.backend(), {}, {}, &cache);
  model.forward(
      model.context(), batch,
      wish.mixed ? Adapters(list, batch.owners) : Adapters(list.empty() ? nullptr : list.front()));
}

}  // namespace

bool take_turns(const Model& model, const KvCache& cache, std::span<const SharedAdapter> adapters,
                const Step* step, bool busy, const std::function<void()>& run) {
  if (model.shard().replicas.size() == 1) {
    if (step != nullptr) {
      run();
    }
    return busy;
  }
  const Wish own = step != nullptr ? wish_for(step->shape(), adapters) : Wish();
  std::vector<Wish> served = {Wish()};
  bool any_busy = false;
  for (const Status& status : model.shard().replicas.all_gather_values<Status>({{own, busy}})) {
    any_busy = any_busy || status.busy;
    if (std::ranges::count(served, status.wish) > 0) {
      continue;
    }
    served.push_back(status.wish);
    if (status.wish == own) {
      run();
    } else {
      run_empty(model, cache, adapters, status.wish);
    }
  }
  return any_busy;
}

}  // namespace nybble
