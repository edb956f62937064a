#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace nybble {

/// A file descriptor, closed with its owner.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

struct Address {
  std::string host;
  int port = 0;

  std::string text() const;
};

/// Listens on loopback alone if the address names that, and else on every interface. Port zero is
/// any that is free.
Descriptor listen_at(const Address& address);
int port_of(const Descriptor& listener);

/// These two give no descriptor if nobody is there yet.
Descriptor accept_from(const Descriptor& listener);
Descriptor connect_to(const Address& address);

/// Whole messages over a TCP socket. No call waits.
class Line {
 public:
  struct Frame {
    uint8_t kind = 0;
    std::string bytes;
  };

  explicit Line(Descriptor socket = Descriptor());

  bool open() const { return static_cast<bool>(socket_); }
  int descriptor() const { return socket_.number(); }
  void close() { socket_ = Descriptor(); }

  /// Sends what the socket takes now, and keeps the rest for `flush`.
  void send(uint8_t kind, const std::string& bytes);
  void flush();
  bool backlogged() const { return open() && !outbox_.empty(); }

  /// Reads what has arrived, and says whether anything had. It closes if the other end has.
  bool fill();
  size_t unread_bytes() const { return inbox_.size(); }
  std::optional<Frame> next();

 private:
  Descriptor socket_;
  std::string inbox_;
  std::string outbox_;
  size_t sent_ = 0;  ///< of the outbox
};

}  // namespace nybble
