#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/decoder.h"
#include "engine/job.h"
#include "engine/options.h"
#include "engine/scheduler.h"

namespace nybble {

class RouteRecorder;

struct RunnerStats {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t used_tokens = 0;  ///< in the pages that running requests hold
  int64_t cache_tokens = 0;

  // Totals.
  int64_t steps = 0;
  int64_t requests = 0;
  int64_t aborted = 0;
  int64_t failed = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  ///< of the requests that have started
  int64_t cached_tokens = 0;  ///< of those
  int64_t generated_tokens = 0;
  DraftCounts drafts;
};

/// The engine's loop, a step at a time, over one KV cache. Engine and Service drive it.
///
/// A step queues its forward pass, then reads what the step before left on the device (tokens or
/// drafts), and only then queues its draws. So the device has work while the host waits, and
/// penalties still see every token.
class Runner {
 public:
  /// The model must outlive it. `need` is for plan_pages.
  Runner(const Model& model, const EngineOptions& options, int64_t need);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  /// The options', or less if the cache cannot hold that.
  int64_t context_length() const;

  /// Lets requests use the adapter, which must not change from now on.
  SharedAdapter share(std::shared_ptr<const Adapter> adapter, std::string identity);
  /// Releases the adapters that no request and no caller holds, with their replayed steps.
  void drop_unused_adapters();
  std::span<const SharedAdapter> adapters() const { return adapters_; }

  /// The request must have passed its check for `context_length`.
  void add(int64_t id, Request request, SharedAdapter adapter);
  /// These ignore an id that is unknown or has finished. The mask is from whole_mask.
  void allow(int64_t id, std::vector<int32_t> mask);
  void abort(int64_t id);
  void abort_all();

  /// Returns false if no replica could do anything. A step that fails is tried again, see
  /// `recover`; but on several ranks it throws, since the others may not have failed.
  bool step();
  /// Whether a constrained request got a token in the last step, and has no new mask yet.
  bool awaits_masks() const { return !masks_due_.empty(); }
  /// Reads what the last step left on the device.
  void settle();
  bool idle() const { return jobs_.empty(); }
  std::vector<Event> take_events();

  void flush_cache() { scheduler_.flush(); }
  void check_cache() const;
  RunnerStats stats() const;

 private:
  /// Results that the host has yet to read: a sheet of drawn tokens, or else drafts.
  struct Flight {
    std::vector<int64_t> ids;  ///< by column
    Tensor tokens;
    std::optional<ScoreSheet> sheet;
    Backend::PendingRead drafts;
  };

  /// What a forward pass gave. A step that decodes has no `hidden`.
  struct States {
    Tensor hidden;
    Tensor logits;
  };

  Job* find(int64_t id);
  std::vector<const Job*> start(std::span<const Work> plan);
  bool run(std::span<const Work> plan);
  void run(const Step& step);
  States forward(const Step& step, RouteRecorder& recorder);
  void keep_routes(const Step& step, RouteRecorder& recorder);
  void score_prompt(const Part& part, const Segment& segment, const Tensor& hidden);
  ScoreSheet draw(const Step& step, const Tensor& logits);
  void send_off(const Step& step, ScoreSheet sheet);
  void verify(const Step& step, const States& states);
  void propose(const Step& step, std::span<const DraftSource> sources, const Tensor& hidden);
  void land();

  /// Gives a request `count` tokens from the sheet, all but the last of them drafts that held.
  void deliver(int64_t id, const ScoreSheet& sheet, int64_t first, int64_t count);
  void emit(Event event);
  void recover(std::span<const Work> plan, const std::string& error);
  void restart(int64_t id);
  void schedule(int64_t id, std::vector<Token> tokens);

  const Model* model_;
  EngineOptions options_;
  int64_t pages_;  ///< the cache has one more, which padding writes to
  KvCache cache_;
  std::vector<int32_t> scratch_pages_;
  std::unique_ptr<Speculator> speculator_;
  std::vector<SharedAdapter> adapters_;
  int64_t adapters_shared_ = 0;
  Decoder decoder_;
  Scheduler scheduler_;
  std::unordered_map<int64_t, Job> jobs_;
  Flight flight_;
  std::vector<int64_t> masks_due_;
  std::vector<Event> events_;
  RunnerStats totals_;
};

}  // namespace nybble
