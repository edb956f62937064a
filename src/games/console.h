#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>

namespace nybble::nes {

using Ram = std::array<uint8_t, 2048>;

/// One bit a button, numbered as libretro numbers them.
using Pad = uint16_t;
constexpr Pad kB = 1U << 0U;
constexpr Pad kStart = 1U << 3U;
constexpr Pad kLeft = 1U << 6U;
constexpr Pad kRight = 1U << 7U;
constexpr Pad kA = 1U << 8U;

/// The host answers on starting, and after each Pad that it is sent, with one of these bytes.
constexpr char kRamFollows = 'R';
constexpr char kErrorFollows = 'E';  ///< text, until the host exits

struct ConsoleOptions {
  std::filesystem::path host;  ///< the program nybble-nes-host
  std::filesystem::path core;
  std::filesystem::path rom;
  int timeout_seconds = 20;  ///< for starting, and for a frame
};

/// An NES, emulated by a libretro core in a process of its own. A core that crashes or hangs
/// causes an Error, and the console is then off.
class Console {
 public:
  explicit Console(ConsoleOptions options);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { switch_off(); }

  void run_frame(Pad pad);
  const Ram& ram() const { return ram_; }

  /// 0 once the console is off.
  pid_t process() const { return process_; }

  /// Ends the process, and returns its status as waitpid gives it.
  int switch_off();

 private:
  void start_host();
  void receive_ram();

  /// Up to `size` bytes; fewer if the host has gone.
  std::string receive(size_t size);

  ConsoleOptions options_;
  pid_t process_ = 0;
  int socket_ = -1;
  Ram ram_{};
};

}  // namespace nybble::nes
