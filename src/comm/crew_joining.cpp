// How a process finds rank 0 and gets its number.

#include <poll.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <utility>

#include "comm/crew.h"
#include "comm/wire.h"

namespace nybble {
namespace {

constexpr size_t kLongestHello = 4096;
constexpr size_t kMostStrangers = 1024;
constexpr int kWelcomeMilliseconds = 10'000;

/// The token, the build, the nodes, the node, the place and the process.
using Hello = std::tuple<std::string, std::string, int, int, int, std::string>;
/// The rank, the size, the timeout and rank 0's name.
using Welcome = std::tuple<int, int, double, std::string>;

std::string this_process() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return str("process ", getpid(), " on ", host.data());
}

std::string name_of(int rank, const std::string& process) {
  return str("rank ", rank, " (", process, ")");
}

std::optional<Line::Frame> await_frame(Line& line) {
  pollfd readable = {.fd = line.descriptor(), .events = POLLIN};
  while (line.open() && poll(&readable, 1, kWelcomeMilliseconds) != 0) {
    line.fill();
    if (std::optional<Line::Frame> frame = line.next()) {
      return frame;
    }
  }
  return std::nullopt;
}

}  // namespace

std::shared_ptr<Crew> Crew::lead(const Seat& seat, int size, double timeout) {
  require(seat.nodes > 0 && size > 0 && size % seat.nodes == 0, size, " ranks do not divide among ",
          seat.nodes, " nodes");
  require(timeout >= 1, "--dist-timeout must be at least 1 s, not ", timeout);
  std::shared_ptr<Crew> crew(new Crew(seat, 0, size, timeout));
  crew->listener_ = listen_at(seat.address);
  crew->seat_.address.port = port_of(crew->listener_);
  crew->peers_[0].joined = true;
  crew->watchdog_.enlist(0, name_of(0, this_process()));
  crew->thread_ = std::thread(&Crew::tend, crew.get());
  return crew;
}

std::shared_ptr<Crew> Crew::join(const Seat& seat) {
  Line line(connect_to(seat.address));
  if (!line.open()) {
    return nullptr;
  }
  const Hello hello(seat.token, seat.build, seat.nodes, seat.node, seat.place, this_process());
  line.send(static_cast<uint8_t>(Kind::hello), wire::pack(hello));
  const std::optional<Line::Frame> answer = await_frame(line);
  const Kind kind = answer ? static_cast<Kind>(answer->kind) : Kind::end;
  if (kind == Kind::fault) {
    fail("rank 0 at ", seat.address.text(), " refused this process: ", answer->bytes);
  }
  require(kind == Kind::welcome, "what listens at ", seat.address.text(),
          " is not rank 0 of a job that waits for ranks");

  const auto [rank, size, timeout, leader] = wire::unpack<Welcome>(answer->bytes);
  std::shared_ptr<Crew> crew(new Crew(seat, rank, size, timeout));
  crew->peers_[0] = {.line = std::move(line), .joined = true};
  crew->watchdog_.enlist(0, leader);
  crew->watchdog_.enlist(rank, name_of(rank, this_process()));
  crew->thread_ = std::thread(&Crew::tend, crew.get());
  return crew;
}

bool Crew::assembled(double seconds) {
  std::unique_lock lock(mutex_);
  const bool all = changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                                     [this] { return ended_ || absentees().empty(); });
  require(!fault_, fault_.value_or(""));
  return all;
}

std::string Crew::absentees() const {
  std::string ranks;
  for (int rank = 0; rank < size_ && rank_ == 0; ++rank) {
    if (!peers_[rank].joined) {
      ranks += str(ranks.empty() ? "" : ", ", "rank ", rank);
    }
  }
  return ranks;
}

void Crew::admit_strangers() {
  while (Descriptor socket = accept_from(listener_)) {
    if (strangers_.size() == kMostStrangers) {
      strangers_.erase(strangers_.begin());
    }
    strangers_.emplace_back(std::move(socket));
  }
  for (Line& line : strangers_) {
    line.fill();
    if (line.unread_bytes() > kLongestHello) {
      line.close();
    } else if (const std::optional<Line::Frame> frame = line.next()) {
      try {
        admit(line, frame->bytes);
      } catch (const Error& error) {
        line.send(static_cast<uint8_t>(Kind::fault), error.what());
        line.close();
      }
    }
  }
  std::erase_if(strangers_, [](const Line& line) { return !line.open(); });
  if (absentees().empty()) {
    listener_ = Descriptor();
    strangers_.clear();
  }
}

void Crew::admit(Line& line, const std::string& hello) {
  const auto [token, build, nodes, node, place, process] = wire::unpack<Hello>(hello);
  require(token == seat_.token, "it belongs to another job, or has another NYBBLE_JOB_TOKEN");
  require(build == seat_.build, "it is nybble ", build, ", and rank 0 is ", seat_.build);
  require(nodes == seat_.nodes, "it has --nnodes ", nodes, ", and rank 0 has ", seat_.nodes);
  const int per_node = size_ / nodes;
  require(node >= 0 && node < nodes && place >= 0 && place < per_node, "there is no node ", node,
          " with a rank ", place);
  const int rank = node * per_node + place;
  require(!peers_[rank].joined, watchdog_.name(rank),
          " has its place: each node needs a --node-rank of its own");

  const Welcome welcome(rank, size_, timeout_, watchdog_.name(0));
  line.send(static_cast<uint8_t>(Kind::welcome), wire::pack(welcome));
  peers_[rank] = {.line = std::move(line), .joined = true};
  watchdog_.enlist(rank, name_of(rank, process));
}

}  // namespace nybble
