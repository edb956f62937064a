// nybble-nes-host CORE ROM: a libretro front end with no picture or sound. It runs one core, as
// cores keep their state in globals, and speaks the protocol of games/console.h on standard input.

#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <string_view>

#include "core/error.h"
#include "games/console.h"
#include "games/nes_host/libretro.h"

namespace nybble::nes {
namespace {

constexpr unsigned kLongestCall = 600;  // seconds; ends a hung core whose parent has gone

// The API's callbacks take no context.
Pad pad = 0;
std::string system_directory;

bool environment(unsigned command, void* data) {
  switch (command) {
    case libretro::kGetCanDupe:
      *static_cast<bool*>(data) = true;
      return true;
    case libretro::kGetSystemDirectory:
      *static_cast<const char**>(data) = system_directory.c_str();
      return true;
    case libretro::kSetPixelFormat:
      return true;
    default:
      return false;
  }
}

int16_t input_state(unsigned port, unsigned device, unsigned /*index*/, unsigned button) {
  const bool ours = port == 0 && device == libretro::kJoypad && button < 8 * sizeof(Pad);
  return ours && ((pad >> button) & 1U) != 0 ? 1 : 0;
}

class Core {
 public:
  Core(const std::string& file, const std::string& rom) : file_(file) {
    library_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library_ == nullptr) {
      fail("cannot load the core: ", dlerror());
    }
    const auto version = call<unsigned>("retro_api_version");
    require(version == libretro::kApiVersion, file, " has version ", version,
            " of the libretro API, not ", libretro::kApiVersion);
    system_directory = std::filesystem::path(rom).parent_path();
    call("retro_set_environment", &environment);
    call("retro_set_video_refresh", +[](const void*, unsigned, unsigned, size_t) {});
    call("retro_set_audio_sample", +[](int16_t, int16_t) {});
    call("retro_set_audio_sample_batch", +[](const int16_t*, size_t frames) { return frames; });
    call("retro_set_input_poll", +[] {});
    call("retro_set_input_state", &input_state);
    call("retro_init");

    std::ifstream stream(rom, std::ios::binary);
    require(stream.is_open(), "cannot read the ROM ", rom);
    image_.assign(std::istreambuf_iterator<char>(stream), {});
    const libretro::GameInfo game = {rom.c_str(), image_.data(), image_.size(), nullptr};
    require(call<bool>("retro_load_game", &game), "the core ", file, " cannot load ", rom);
    call("retro_set_controller_port_device", 0U, libretro::kJoypad);
  }

  void run_frame() const { call("retro_run"); }

  std::string_view ram() const {
    const auto size = call<size_t>("retro_get_memory_size", libretro::kSystemRam);
    const void* data = call<void*>("retro_get_memory_data", libretro::kSystemRam);
    require(data != nullptr && size >= sizeof(Ram), file_, " does not show the ", sizeof(Ram),
            " bytes of an NES's RAM; use another core, such as Nestopia");
    return {static_cast<const char*>(data), sizeof(Ram)};
  }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    void* function = dlsym(library_, name);
    require(function != nullptr, file_, " is not a libretro core: it has no ", name);
    return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
  }

  std::string file_;
  std::string image_;  ///< a core may keep pointing into it
  void* library_ = nullptr;
};

void answer(char kind, std::string_view body) {
  const std::string message = kind + std::string(body);
  send(STDIN_FILENO, message.data(), message.size(), 0);
}

void serve(const std::string& file, const std::string& rom) {
  alarm(kLongestCall);
  const Core core(file, rom);
  while (true) {
    answer(kRamFollows, core.ram());
    alarm(0);
    if (recv(STDIN_FILENO, &pad, sizeof(pad), MSG_WAITALL) != sizeof(pad)) {
      return;
    }
    alarm(kLongestCall);
    core.run_frame();
  }
}

}  // namespace
}  // namespace nybble::nes

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "This program is started by `nybble rl --env nes` and `nybble eval --task nes`.\n";
    return 2;
  }
  // Both ways out skip the destructors of a core that is still running.
  try {
    nybble::nes::serve(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    nybble::nes::answer(nybble::nes::kErrorFollows, error.what());
    _exit(1);
  }
  _exit(0);
}
