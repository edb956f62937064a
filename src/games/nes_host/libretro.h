#pragma once

#include <cstddef>

/// The few types and numbers of the libretro API, version 1, that the front end uses.
namespace nybble::libretro {

constexpr unsigned kApiVersion = 1;
constexpr unsigned kJoypad = 1;     ///< a device
constexpr unsigned kSystemRam = 2;  ///< a kind of memory

// What a core may ask of its environment.
constexpr unsigned kGetCanDupe = 3;
constexpr unsigned kGetSystemDirectory = 9;
constexpr unsigned kSetPixelFormat = 10;

struct GameInfo {
  const char* path;
  const void* data;
  size_t size;
  const char* meta;
};

}  // namespace nybble::libretro
