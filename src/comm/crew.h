#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/socket.h"
#include "comm/watchdog.h"

namespace nybble {

/// Where a process belongs in a job.
struct Seat {
  Address address;  ///< rank 0's
  int nodes = 1;
  int node = 0;
  int place = 0;      ///< among its node's ranks
  std::string token;  ///< the same in all of the job's processes
  std::string build;  ///< likewise: the version
};

/// A job's processes, each with a TCP line to rank 0. The lines carry orders, reports and
/// heartbeats, and never tensors. A thread tends them, and ends every wait once a rank has died or
/// is stuck. Any thread may call any method.
class Crew {
 public:
  /// Messages keep their order within a channel.
  enum class Channel : uint8_t { setup, calls, engine };

  /// What must be woken and watched besides the crew's own waits: a GPU's exchanges.
  class Watcher {
   public:
    virtual ~Watcher() = default;
    /// Amends this rank's pulse.
    virtual void feel(Pulse& pulse) = 0;
    virtual void abort() = 0;
  };

  /// While it lasts, the rank is in that state.
  class Wait {
   public:
    Wait(Crew& crew, Pulse::State state);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

   private:
    Crew& crew_;
    Pulse::State state_;
  };

  /// Rank 0 of `size`. It listens, and returns at once. `timeout` is the watchdog's.
  static std::shared_ptr<Crew> lead(const Seat& seat, int size, double timeout);
  /// Any other rank, or null if rank 0 is not listening yet.
  static std::shared_ptr<Crew> join(const Seat& seat);

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int port() const { return seat_.address.port; }
  /// Waits up to `seconds` for all ranks to have joined, and says whether they have.
  bool assembled(double seconds);

  /// From rank 0 to all others, or from another to rank 0.
  void send(Channel channel, const std::string& bytes);
  /// Sleeps until rank 0 sends something. Gives nothing once the job has ended well.
  std::optional<std::string> receive(Channel channel);
  /// On rank 0: a message from each other rank.
  std::vector<std::string> collect(Channel channel);
  /// Every rank's bytes, on the setup channel.
  std::vector<std::string> all_gather(const std::string& bytes);

  /// The error that ended this rank's latest call, or nothing. It is a fault if others wait on.
  void set_error(std::string error);
  /// Ends the job, and names this rank as the cause.
  void fail_here(const std::string& error);
  /// Ends the job with that message.
  void fail_job(const std::string& fault);
  std::optional<std::string> fault() const;
  /// Why the job has ended, well or not; or nothing while it runs.
  std::optional<std::string> ending() const;
  /// Throws that, if there is one.
  void check() const;
  /// The same after a moment, for a transport's error: its likely cause is a death, which is named.
  void check_soon();
  void watch(Watcher* watcher);
  void unwatch(Watcher* watcher);

  /// Tells rank 0 that this rank has been asked to stop.
  void ask_to_stop();
  /// Sleeps until a rank has been asked to stop, and gives its name; or until the job has ended.
  std::optional<std::string> await_stop();
  /// On rank 0, ends the job well.
  void close();

 private:
  enum class Kind : uint8_t { setup, calls, engine, hello, welcome, pulse, stop, fault, end };
  static constexpr size_t kChannels = 3;

  struct Peer {
    Line line;
    bool joined = false;
    std::array<std::deque<std::string>, kChannels> inbox;
  };

  Crew(Seat seat, int rank, int size, double timeout);

  void tend();
  void sleep_on_lines(std::unique_lock<std::mutex>& lock);
  void beat(double seconds);
  void abort_watchers();

  // The mutex must be held for these.
  void admit_strangers();
  void admit(Line& line, const std::string& hello);
  void read_from(int rank);
  void post(Kind kind, const std::string& bytes);
  void end_with(const std::string& fault);
  std::string absentees() const;
  bool has_mail(int rank, Channel channel) const;
  std::string take_mail(int rank, Channel channel);

  Seat seat_;
  int rank_;
  int size_;
  double timeout_;
  Descriptor alarm_;  ///< wakes the thread

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Descriptor listener_;
  std::vector<Line> strangers_;
  std::vector<Peer> peers_;  ///< by rank
  Watchdog watchdog_;
  std::array<int, 5> waits_{};  ///< by state
  Pulse pulse_;
  double age_ = 0;
  std::deque<std::string> stops_;
  std::optional<std::string> fault_;
  bool ended_ = false;

  std::mutex watchers_mutex_;  ///< never taken before the other
  std::vector<Watcher*> watchers_;

  std::thread thread_;
};

}  // namespace nybble
