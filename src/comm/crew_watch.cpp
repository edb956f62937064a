// The thread that tends a crew's lines.

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "comm/crew.h"
#include "comm/wire.h"

namespace nybble {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kBeat(250);

}  // namespace

void Crew::tend() {
  Clock::time_point last_beat = Clock::now();
  std::unique_lock lock(mutex_);
  while (!ended_) {
    try {
      if (listener_) {
        admit_strangers();
      }
      for (int rank = 0; rank < size_; ++rank) {
        read_from(rank);
      }
      changed_.notify_all();
      if (const Clock::duration passed = Clock::now() - last_beat; passed >= kBeat) {
        last_beat += passed;
        // Time in which this process was suspended counts against nobody.
        beat(std::chrono::duration<double>(std::min<Clock::duration>(passed, 4 * kBeat)).count());
      }
    } catch (const std::exception& error) {
      end_with(str(watchdog_.name(rank_), " failed: ", error.what()));
    }
    sleep_on_lines(lock);
  }
  listener_ = Descriptor();
  if (fault_) {
    lock.unlock();
    abort_watchers();
  }
}

void Crew::sleep_on_lines(std::unique_lock<std::mutex>& lock) {
  std::vector<pollfd> watched = {{.fd = alarm_.number(), .events = POLLIN},
                                 {.fd = listener_.number(), .events = POLLIN}};
  const auto add = [&](const Line& line) {
    const int events = line.backlogged() ? POLLIN | POLLOUT : POLLIN;
    watched.push_back({.fd = line.descriptor(), .events = static_cast<int16_t>(events)});
  };
  std::ranges::for_each(strangers_, add);
  std::ranges::for_each(peers_, add, &Peer::line);
  lock.unlock();
  poll(watched.data(), watched.size(), kBeat.count());
  eventfd_t alarms = 0;
  eventfd_read(alarm_.number(), &alarms);
  lock.lock();
}

void Crew::read_from(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.joined || rank == rank_) {
    return;
  }
  peer.line.flush();
  if (peer.line.fill()) {
    watchdog_.heard_from(rank);
  }
  while (std::optional<Line::Frame> frame = peer.line.next()) {
    switch (static_cast<Kind>(frame->kind)) {
      case Kind::pulse:
        if (rank_ == 0) {
          watchdog_.note(rank, wire::unpack<Pulse>(frame->bytes));
        }
        break;
      case Kind::stop:
        stops_.push_back(watchdog_.name(rank));
        break;
      case Kind::fault:
        end_with(frame->bytes);
        break;
      case Kind::end:
        ended_ = true;
        break;
      default:
        peer.inbox.at(frame->kind).push_back(std::move(frame->bytes));
    }
  }
  if (!peer.line.open()) {
    end_with(str(watchdog_.name(rank), " has died"));
  }
}

void Crew::beat(double seconds) {
  Pulse pulse = pulse_;
  for (size_t state = 0; state < waits_.size(); ++state) {
    pulse.state = waits_[state] > 0 ? static_cast<Pulse::State>(state) : pulse.state;
  }
  {
    const std::scoped_lock lock(watchers_mutex_);
    for (Watcher* watcher : watchers_) {
      watcher->feel(pulse);
    }
  }
  post(Kind::pulse, wire::pack(pulse));

  // Only rank 0 knows enough to say who is stuck. The others watch for its silence.
  watchdog_.heard_from(rank_);
  if (rank_ == 0) {
    watchdog_.note(0, pulse);
  }
  if (const std::optional<std::string> fault = watchdog_.advance(seconds)) {
    end_with(*fault);
  }
  age_ += seconds;
  if (age_ > timeout_ && !absentees().empty()) {
    end_with(str(absentees(), " did not reach rank 0 at ", seat_.address.text(), " within ",
                 timeout_, " s (--dist-timeout)"));
  }
}

void Crew::abort_watchers() {
  const std::scoped_lock lock(watchers_mutex_);
  for (Watcher* watcher : watchers_) {
    watcher->abort();
  }
}

}  // namespace nybble
