#include "games/console.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace nybble::nes {
namespace {

constexpr size_t kLongestError = 4096;

std::string reason(int error) {
  return std::generic_category().message(error);
}

}  // namespace

Console::Console(ConsoleOptions options) : options_(std::move(options)) {
  require(std::filesystem::is_regular_file(options_.rom), "the ROM ", options_.rom.string(),
          " is not a file");
  require(std::filesystem::is_regular_file(options_.core), "the core ", options_.core.string(),
          " is not a file");
  start_host();
  receive_ram();
}

void Console::start_host() {
  std::string host = options_.host;
  std::string core = std::filesystem::absolute(options_.core);
  std::string rom = std::filesystem::absolute(options_.rom);
  const std::array<char*, 4> arguments = {host.data(), core.data(), rom.data(), nullptr};

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot open a connection to the core: ", reason(errno));
  }
  socket_ = ends[0];

  // What a core prints must not mix with our output. In a process group of its own it is spared
  // Ctrl-C, after which a run finishes its step.
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error =
      posix_spawn(&process_, host.c_str(), &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  if (error != 0) {
    process_ = 0;
    switch_off();
    fail("cannot start ", host, ": ", reason(error));
  }
}

void Console::run_frame(Pad pad) {
  require(process_ != 0, "the console is off; start another game");
  send(socket_, &pad, sizeof(pad), MSG_NOSIGNAL);  // A failure shows in the answer.
  receive_ram();
}

void Console::receive_ram() {
  const std::string kind = receive(1);
  const bool refused = kind.starts_with(kErrorFollows);
  const std::string body = receive(refused ? kLongestError : ram_.size());
  if (kind.starts_with(kRamFollows) && body.size() == ram_.size()) {
    std::ranges::copy(body, ram_.begin());
    return;
  }
  const int status = switch_off();
  require(!refused, body);
  fail("the core ", options_.core.string(),
       WIFSIGNALED(status) ? str(" crashed with signal ", WTERMSIG(status))
                           : str(" exited with status ", WEXITSTATUS(status)));
}

std::string Console::receive(size_t size) {
  std::string bytes(size, '\0');
  size_t filled = 0;
  while (filled < size) {
    pollfd waiting = {.fd = socket_, .events = POLLIN, .revents = 0};
    const int ready = poll(&waiting, 1, 1000 * options_.timeout_seconds);
    if (ready == 0) {
      switch_off();
      fail("the core ", options_.core.string(), " hung: no answer within ",
           options_.timeout_seconds, " s");
    }
    const ssize_t count = ready > 0 ? recv(socket_, &bytes[filled], size - filled, 0) : -1;
    if (count > 0) {
      filled += count;
    } else if (count == 0 || errno != EINTR) {
      break;
    }
  }
  bytes.resize(filled);
  return bytes;
}

int Console::switch_off() {
  int status = 0;
  if (process_ != 0) {
    kill(process_, SIGKILL);
    while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
    }
    process_ = 0;
  }
  if (socket_ >= 0) {
    close(std::exchange(socket_, -1));
  }
  return status;
}

}  // namespace nybble::nes
