#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace nybble::plan {

/// Rates are those that a simple loop reaches, in bytes or operations a second.
struct Gpu {
  std::string name;
  int64_t bytes = 0;
  double memory_rate = 0;
  double flop_rate = 0;  ///< in bf16, with the instructions that nybble uses on it
  double host_rate = 0;  ///< from pinned host memory
  double peer_rate = 0;  ///< to the machine's other GPUs, in each direction; zero if it has none
  int64_t per_machine = 8;
  bool hopper = false;   ///< it runs Hopper's kernels, and not only the portable ones
  bool unified = false;  ///< its memory is the host's too
};

struct Hardware {
  Gpu gpu;
  int64_t gpus = 1;
  int64_t usable_bytes = 0;  ///< what tensors may take of each
  /// Of each machine. What is absent is taken to be enough.
  std::optional<int64_t> host_bytes;
  std::optional<int64_t> disk_bytes;
  double disk_rate = 5e9;      ///< one NVMe drive
  double network_rate = 45e9;  ///< for each GPU, in each direction: a port of 400 Gbit/s

  int64_t machines() const;
  int64_t gpus_per_machine() const;
  /// Between GPUs that are up to `span` ranks apart.
  double peer_rate(int64_t span) const;
};

/// The same machines with another count of GPUs.
Hardware with_gpus(Hardware hardware, int64_t gpus);

/// From "8xH100" or "H100", in either case. "H100-portable" is one without Hopper's own kernels.
/// An error lists the known GPUs.
Hardware hardware_named(std::string_view name);

}  // namespace nybble::plan
