#include "comm/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "comm/wire.h"

namespace nybble {
namespace {

using Header = std::tuple<uint8_t, uint64_t>;  // a frame's kind and length
constexpr size_t kHeaderBytes = sizeof(uint8_t) + sizeof(uint64_t);

using Candidates = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Candidates resolve(const char* host, int port, int family) {
  const addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host, str(port).c_str(), &hints, &found);
  require(status == 0, "cannot find the host '", host != nullptr ? host : "",
          "': ", gai_strerror(status));
  return {found, &freeaddrinfo};
}

template <typename Value>
void set_option(const Descriptor& socket, int level, int name, Value value) {
  setsockopt(socket.number(), level, name, &value, sizeof(value));
}

bool would_wait() {
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) {
    ::close(number_);
  }
}

std::string Address::text() const {
  return host.find(':') == std::string::npos ? str(host, ":", port) : str("[", host, "]:", port);
}

Descriptor listen_at(const Address& address) {
  const std::string& host = address.host;
  const bool local = host == "localhost" || host == "::1" || host.starts_with("127.");
  const int family = resolve(host.c_str(), address.port, AF_UNSPEC)->ai_family;
  const Candidates own = resolve(local ? host.c_str() : nullptr, address.port, family);
  Descriptor listener(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.number(), own->ai_addr, own->ai_addrlen) != 0 ||
      listen(listener.number(), SOMAXCONN) != 0) {
    fail("rank 0 cannot listen at ", address.text(), ": ", std::strerror(errno),
         "; choose another port with --nccl-init-addr");
  }
  return listener;
}

int port_of(const Descriptor& listener) {
  sockaddr_in6 address{};  // the port has the same place in both families
  socklen_t length = sizeof(address);
  getsockname(listener.number(), reinterpret_cast<sockaddr*>(&address), &length);
  return ntohs(address.sin6_port);
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC));
}

Descriptor connect_to(const Address& address) {
  const Candidates candidates = resolve(address.host.c_str(), address.port, AF_UNSPEC);
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    Descriptor attempt(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    set_option(attempt, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 2});
    if (connect(attempt.number(), at->ai_addr, at->ai_addrlen) == 0) {
      return attempt;
    }
  }
  return Descriptor();
}

Line::Line(Descriptor socket) : socket_(std::move(socket)) {
  if (open()) {
    set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  }
}

void Line::send(uint8_t kind, const std::string& bytes) {
  if (open()) {
    wire::put(outbox_, Header(kind, bytes.size()));
    outbox_ += bytes;
    flush();
  }
}

void Line::flush() {
  while (backlogged()) {
    const ssize_t count = ::send(descriptor(), outbox_.data() + sent_, outbox_.size() - sent_,
                                 MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && would_wait()) {
      return;
    }
    sent_ += count < 0 ? 0 : count;
    if (count < 0 || sent_ == outbox_.size()) {  // `fill` notices a broken line
      outbox_.clear();
      sent_ = 0;
    }
  }
}

bool Line::fill() {
  constexpr size_t kMostAtOnce = size_t{4} << 20;
  const size_t before = inbox_.size();
  std::array<char, size_t{64} << 10> piece;
  while (open() && inbox_.size() - before < kMostAtOnce) {
    const ssize_t count = recv(descriptor(), piece.data(), piece.size(), MSG_DONTWAIT);
    if (count > 0) {
      inbox_.append(piece.data(), count);
    } else if (count < 0 && would_wait()) {
      break;
    } else {
      close();
    }
  }
  return inbox_.size() > before;
}

std::optional<Line::Frame> Line::next() {
  if (inbox_.size() < kHeaderBytes) {
    return std::nullopt;
  }
  const auto [kind, length] = wire::unpack<Header>({inbox_.data(), kHeaderBytes});
  if (inbox_.size() - kHeaderBytes < length) {
    return std::nullopt;
  }
  Frame frame = {kind, inbox_.substr(kHeaderBytes, length)};
  inbox_.erase(0, kHeaderBytes + length);
  return frame;
}

}  // namespace nybble
