#include "core/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

namespace nybble {
namespace {

/// The number after `key` in a file of such lines, or `otherwise`.
int64_t read_figure(const char* path, const std::string& key, int64_t otherwise) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string word;
    int64_t value = 0;
    if (std::istringstream(line) >> word >> value && word == key) {
      return value;
    }
  }
  return otherwise;
}

}  // namespace

int64_t available_host_bytes(int64_t held) {
  const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  int64_t available =
      read_figure("/proc/meminfo", "MemAvailable:", (installed - held) / 1024) * 1024;
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    available =
        std::min(available, limit - read_figure("/sys/fs/cgroup/memory.stat", "anon", held));
  }
  if (rlimit data{}; getrlimit(RLIMIT_DATA, &data) == 0 && data.rlim_cur != RLIM_INFINITY) {
    const auto limit = std::min<rlim_t>(data.rlim_cur, std::numeric_limits<int64_t>::max());
    const int64_t used = read_figure("/proc/self/status", "VmData:", held / 1024) * 1024;
    available = std::min(available, static_cast<int64_t>(limit) - used);
  }
  return std::max<int64_t>(available, 0);
}

}  // namespace nybble
