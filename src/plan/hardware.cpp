#include "plan/hardware.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"

namespace nybble::plan {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kMostGpus = 4096;

/// As the maker states them. Links are for one direction.
struct DataSheet {
  const char* name = "";
  int64_t mebibytes = 0;
  double memory_gb_per_s = 0;
  double tflops = 0;
  double host_gb_per_s = 0;
  double peer_gb_per_s = 0;
  int64_t per_machine = 8;
  bool hopper = false;
  bool unified = false;
};

// Without NVLink, GPUs share the host's links. The portable kernels do not use the instructions
// that give a B200 its 2,250 TFLOP/s, so it has an H100's rate for each of its multiprocessors.
constexpr DataSheet kSheets[] = {
    {"A100", 81920, 2039, 312, 32, 300},
    {"A100-40GB", 40960, 1555, 312, 32, 300},
    {"L40S", 46068, 864, 362, 32, 16},
    {"RTX4090", 24564, 1008, 165, 32, 16},
    {"RTX5090", 32607, 1792, 210, 64, 32},
    {"RTXPRO6000", 97887, 1792, 504, 64, 32},
    {"H100", 81559, 3350, 989, 64, 450, 8, true},
    {"H200", 143771, 4800, 989, 64, 450, 8, true},
    {"GH200", 97871, 4000, 989, 450, 0, 1, true},
    {"B200", 183359, 7700, 989.0 * 148 / 132, 64, 900},
    {"GB10", 122500, 273, 125, 273, 0, 1, false, true},
};

/// Every GPU is taken to reach the shares of its data sheet that an H100 was measured to.
Gpu gpu_of(const DataSheet& sheet) {
  constexpr double kMemoryShare = 3184.0 / 3350;
  constexpr double kFlopShare = 780.0 / 989;
  constexpr double kLinkShare = 54.0 / 64;
  return {.name = sheet.name,
          .bytes = sheet.mebibytes * kMiB,
          .memory_rate = sheet.memory_gb_per_s * 1e9 * kMemoryShare,
          .flop_rate = sheet.tflops * 1e12 * kFlopShare,
          .host_rate = sheet.host_gb_per_s * 1e9 * kLinkShare,
          .peer_rate = sheet.peer_gb_per_s * 1e9 * kLinkShare,
          .per_machine = sheet.per_machine,
          .hopper = sheet.hopper,
          .unified = sheet.unified};
}

/// In capitals, without spaces and hyphens.
std::string plain(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (letter != ' ' && letter != '-' && letter != '_') {
      letters += static_cast<char>(std::toupper(letter));
    }
  }
  return letters;
}

Gpu gpu_named(const std::string& name) {
  constexpr std::string_view kPortable = "PORTABLE";
  if (name.ends_with(kPortable)) {
    Gpu gpu = gpu_named(name.substr(0, name.size() - kPortable.size()));
    gpu.hopper = false;
    return gpu;
  }
  std::string known;
  for (const DataSheet& sheet : kSheets) {
    const std::string own = plain(sheet.name);
    if (name == own || (name == own + "80GB" && ceil_div(sheet.mebibytes, 1024) == 80)) {
      return gpu_of(sheet);
    }
    known += str(known.empty() ? "" : ", ", sheet.name);
  }
  fail("unknown GPU '", name, "': give a count and a name, such as 8xH100, from ", known);
}

}  // namespace

int64_t Hardware::machines() const {
  return ceil_div(gpus, gpu.per_machine);
}

int64_t Hardware::gpus_per_machine() const {
  return ceil_div(gpus, machines());
}

double Hardware::peer_rate(int64_t span) const {
  return span <= gpus_per_machine() && gpu.peer_rate > 0 ? gpu.peer_rate : network_rate;
}

Hardware with_gpus(Hardware hardware, int64_t gpus) {
  constexpr int64_t kDriver = 1024 * kMiB;
  constexpr int64_t kNccl = 1536 * kMiB;
  constexpr int64_t kSystem = 6144 * kMiB;
  hardware.gpus = gpus;
  hardware.usable_bytes =
      hardware.gpu.bytes - kDriver - (gpus > 1 ? kNccl : 0) - (hardware.gpu.unified ? kSystem : 0);
  return hardware;
}

Hardware hardware_named(std::string_view name) {
  int64_t count = 1;
  const char* end = std::from_chars(name.data(), name.data() + name.size(), count).ptr;
  const auto digits = static_cast<size_t>(end - name.data());
  std::string rest = plain(name.substr(digits));
  if (digits > 0 && rest.starts_with('X')) {
    rest.erase(0, 1);
  } else if (digits > 0) {
    rest = plain(name);
  }
  Hardware hardware{.gpu = gpu_named(rest)};
  require(count > 0 && count <= kMostGpus && digits < 10, "the count of GPUs in '", name,
          "' must be from 1 to ", kMostGpus);
  if (hardware.gpu.unified) {
    hardware.network_rate /= 2;  // its ports take 200 Gbit/s
  }
  hardware = with_gpus(hardware, count);
  const int64_t machines = hardware.machines();
  require(count % machines == 0, count, " GPUs do not divide among ", machines,
          " machines: plan for ", count / machines * machines, " or ",
          hardware.gpus_per_machine() * machines);
  return hardware;
}

}  // namespace nybble::plan
