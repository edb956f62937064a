// A crew's messages and its end. Joining is in crew_joining.cpp, and the thread in crew_watch.cpp.

#include "comm/crew.h"

#include <sys/eventfd.h>

#include <chrono>
#include <utility>

#include "comm/wire.h"

namespace nybble {
namespace {

constexpr const char* kStopped = "the other ranks have been stopped";

}  // namespace

Crew::Wait::Wait(Crew& crew, Pulse::State state) : crew_(crew), state_(state) {
  const std::scoped_lock lock(crew_.mutex_);
  ++crew_.waits_[static_cast<size_t>(state_)];
}

Crew::Wait::~Wait() {
  const std::scoped_lock lock(crew_.mutex_);
  --crew_.waits_[static_cast<size_t>(state_)];
  ++crew_.pulse_.waits_ended;
}

Crew::Crew(Seat seat, int rank, int size, double timeout)
    : seat_(std::move(seat)),
      rank_(rank),
      size_(size),
      timeout_(timeout),
      alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      peers_(size),
      watchdog_(size, timeout) {}

Crew::~Crew() {
  close();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Crew::send(Channel channel, const std::string& bytes) {
  check();
  const std::scoped_lock lock(mutex_);
  post(static_cast<Kind>(channel), bytes);
}

std::optional<std::string> Crew::receive(Channel channel) {
  const Wait wait(*this, Pulse::State::idle);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ || has_mail(0, channel); });
  require(!fault_, fault_.value_or(""));
  return has_mail(0, channel) ? std::optional(take_mail(0, channel)) : std::nullopt;
}

std::vector<std::string> Crew::collect(Channel channel) {
  const Wait wait(*this, Pulse::State::collecting);
  std::vector<std::string> messages;
  std::unique_lock lock(mutex_);
  for (int rank = 1; rank < size_; ++rank) {
    changed_.wait(lock, [&] { return ended_ || has_mail(rank, channel); });
    require(!ended_, fault_.value_or(kStopped));
    messages.push_back(take_mail(rank, channel));
  }
  return messages;
}

std::vector<std::string> Crew::all_gather(const std::string& bytes) {
  const Wait wait(*this, Pulse::State::exchanging);
  if (rank_ > 0) {
    send(Channel::setup, bytes);
    const std::optional<std::string> all = receive(Channel::setup);
    require(all.has_value(), "rank 0 has ended the job");
    return wire::unpack<std::vector<std::string>>(*all);
  }
  std::vector<std::string> all = collect(Channel::setup);
  all.insert(all.begin(), bytes);
  send(Channel::setup, wire::pack(all));
  return all;
}

void Crew::set_error(std::string error) {
  const std::scoped_lock lock(mutex_);
  pulse_.error = std::move(error);
}

void Crew::fail_here(const std::string& error) {
  const std::scoped_lock lock(mutex_);
  end_with(str(watchdog_.name(rank_), " failed: ", error));
}

void Crew::fail_job(const std::string& fault) {
  const std::scoped_lock lock(mutex_);
  end_with(fault);
}

std::optional<std::string> Crew::fault() const {
  const std::scoped_lock lock(mutex_);
  return fault_;
}

std::optional<std::string> Crew::ending() const {
  const std::scoped_lock lock(mutex_);
  return ended_ ? std::optional(fault_.value_or(kStopped)) : std::nullopt;
}

void Crew::check() const {
  if (const std::optional<std::string> message = ending()) {
    fail(*message);
  }
}

void Crew::check_soon() {
  {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::seconds(2), [this] { return ended_; });
  }
  check();
}

void Crew::watch(Watcher* watcher) {
  const std::scoped_lock lock(watchers_mutex_);
  watchers_.push_back(watcher);
}

void Crew::unwatch(Watcher* watcher) {
  const std::scoped_lock lock(watchers_mutex_);
  std::erase(watchers_, watcher);
}

void Crew::ask_to_stop() {
  const std::scoped_lock lock(mutex_);
  post(Kind::stop, "");
}

std::optional<std::string> Crew::await_stop() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return ended_ || !stops_.empty(); });
  if (ended_) {
    return std::nullopt;
  }
  std::string name = std::move(stops_.front());
  stops_.pop_front();
  return name;
}

void Crew::close() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(ended_, true) && rank_ == 0) {
    post(Kind::end, "");
  }
  eventfd_write(alarm_.number(), 1);
  changed_.notify_all();
}

void Crew::post(Kind kind, const std::string& bytes) {
  for (Peer& peer : peers_) {
    peer.line.send(static_cast<uint8_t>(kind), bytes);
    if (peer.line.backlogged()) {
      eventfd_write(alarm_.number(), 1);
    }
  }
}

void Crew::end_with(const std::string& fault) {
  if (!std::exchange(ended_, true)) {
    fault_ = fault;
    post(Kind::fault, fault);
    eventfd_write(alarm_.number(), 1);
    changed_.notify_all();
  }
}

bool Crew::has_mail(int rank, Channel channel) const {
  return !peers_[rank].inbox[static_cast<size_t>(channel)].empty();
}

std::string Crew::take_mail(int rank, Channel channel) {
  std::deque<std::string>& inbox = peers_[rank].inbox[static_cast<size_t>(channel)];
  std::string bytes = std::move(inbox.front());
  inbox.pop_front();
  return bytes;
}

}  // namespace nybble
