#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/doorbell.h"
#include "engine/relay.h"

namespace nybble {

struct ServiceStats : RunnerStats {
  bool paused = false;
  double step_seconds = 0;  ///< how long the current step has run; zero between steps
};

/// The engine's loop on a thread of its own. Any thread may call any method. On several ranks,
/// all construct it and only rank 0 calls it; on the others, closing waits until rank 0 has.
class Service {
 public:
  /// The model must outlive the service, and be used for nothing else until it is closed.
  Service(const Model& model, const EngineOptions& options);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  // These do not wait for the loop.

  /// The most tokens in a prompt and its completion.
  int64_t context_length() const { return context_length_; }
  /// Fails as `submit` would.
  void check(const Request& request, const std::optional<std::string>& adapter) const;
  /// Returns the request's id. Exactly one of its events, the last, has a `finish`.
  int64_t submit(Request request, const std::optional<std::string>& adapter = {});
  /// Ignores an id that is unknown or has finished.
  void abort(int64_t id);
  /// Lets a constrained request draw its next token: token t, if bit t % 32 of word t / 32 is set.
  void allow(int64_t id, std::span<const int32_t> mask);

  /// Readable while events wait.
  int descriptor() const { return doorbell_.descriptor(); }
  /// All that has happened since the last call, in one event for each request.
  std::vector<Event> take_events();
  ServiceStats stats() const;
  std::vector<std::string> adapters() const;
  bool closed() const;

  // These wait for their turn between two steps.

  /// Replaces any adapter of that name. Requests that were submitted keep the one that they had.
  /// Steps go on meanwhile, for a third to a half of the time, unless there are several ranks.
  void load_adapter(const std::string& name, const std::filesystem::path& folder);
  void unload_adapter(const std::string& name);
  void pause();
  void resume();
  void flush_cache();
  /// Fails if a page of the cache is leaked or miscounted.
  void check_cache();

  /// Refuses new requests, finishes the others or with `drain` false aborts them, and waits for
  /// that. A call that aborts cuts short one that drains.
  void close(bool drain = true);

 private:
  using Clock = std::chrono::steady_clock;
  using Command = std::function<void()>;

  struct Turn {
    static constexpr Clock::duration kShortest = std::chrono::milliseconds(2);

    Clock::time_point start = Clock::now();
    Clock::duration length = kShortest;
  };

  void loop();
  /// Waits for something to do. False once the service has ended.
  bool await(bool busy);
  bool await_command(Clock::time_point deadline);
  void run_commands();
  /// Takes a step unless paused, and publishes. False if there was nothing to do.
  bool step();
  /// Once a long command's turn is over, gives one to the loop's other work.
  void give_way(Turn& turn);
  void publish();
  void post(Command command);
  /// Runs it on the loop's thread, and passes on its exception.
  void call(const Command& command);
  /// The mutex must be held.
  SharedAdapter find_adapter(const std::optional<std::string>& name) const;

  const Model* model_;
  Relay relay_;  ///< the loop's alone
  int64_t context_length_;
  Doorbell doorbell_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Command> commands_;
  std::map<int64_t, Event> events_;
  std::map<std::string, SharedAdapter> adapters_;
  RunnerStats stats_;
  int64_t submitted_ = 0;
  std::optional<Clock::time_point> step_start_;
  bool paused_ = false;
  bool closing_ = false;
  bool ended_ = false;

  std::mutex loading_;  ///< so that one load never gives way to another
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace nybble
