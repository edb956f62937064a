#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/replicas.h"

namespace nybble {

class Crew;

/// A service's runner on all of the model's ranks. What happens when depends on clients and clocks,
/// so rank 0 alone decides it. Each of its calls is sent to the others, which repeat it. Most calls
/// are the runner's own.
///
/// On several ranks a failed step cannot be tried again. It ends the job, and from then on every
/// request fails with the job's fault.
class Relay {
 public:
  Relay(const Model& model, const EngineOptions& options);

  bool leads() const { return model_->ranks().rank() == 0; }
  /// On the other ranks: repeats rank 0's calls until its `dismiss`, or the job's end.
  void follow();
  void dismiss();

  int64_t context_length() const { return replicas_.runner().context_length(); }
  bool awaits_masks() const { return replicas_.runner().awaits_masks(); }
  bool idle() const { return crew_ ? open_.empty() : replicas_.idle(); }
  RunnerStats stats() const { return replicas_.stats(); }
  void check_cache() const { replicas_.runner().check_cache(); }

  /// `between` is called now and then, and may use the relay; but only on a rank that is alone.
  SharedAdapter load_adapter(const std::filesystem::path& folder,
                             const std::function<void()>& between);
  void drop_unused_adapters();

  void add(int64_t id, Request request, SharedAdapter adapter);
  void allow(int64_t id, std::vector<int32_t> mask);
  void abort(int64_t id);
  void abort_all();
  void flush_cache();
  void settle();
  bool step();
  std::vector<Event> take_events();

 private:
  enum class Order : uint8_t {
    load,
    keep,
    add,
    allow,
    abort,
    abort_all,
    flush,
    settle,
    step,
    events,
    end
  };

  /// Sends the order, and then does rank 0's part of it.
  template <typename... Arguments>
  void perform(const std::function<void()>& part, Order order, const Arguments&... arguments);
  void obey(Order order, std::string_view arguments);
  /// Fails on every rank or on none.
  SharedAdapter load_together(const std::filesystem::path& folder);

  const Model* model_;
  Replicas replicas_;
  std::shared_ptr<Crew> crew_;       ///< null for a rank that is alone
  std::set<int64_t> open_;           ///< on rank 0: the requests that have not finished
  std::vector<SharedAdapter> kept_;  ///< on the others: the adapters that rank 0 has
};

}  // namespace nybble
