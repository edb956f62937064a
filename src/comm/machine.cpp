#include "comm/machine.h"

#include <sched.h>
#include <sys/stat.h>

#include <fstream>

#include "core/error.h"

namespace nybble {

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat memory{};  // containers on one kernel each have their own
  stat("/dev/shm", &memory);
  return str(boot, " ", memory.st_dev);
}

std::vector<int> usable_cores() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) {
      cores.push_back(core);
    }
  }
  return cores.empty() ? std::vector{0} : cores;
}

}  // namespace nybble
