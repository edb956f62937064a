#include "comm/library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include <cerrno>
#include <cstring>

#include "comm/socket.h"
#include "core/error.h"

namespace nybble {

Library::Library(std::span<const std::string> names, const std::string& advice) {
  std::string cause = "no library is known";
  for (const std::string& name : names) {
    handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) {
      link_map* map = nullptr;
      dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
      path_ = map->l_name;
      return;
    }
    cause = dlerror();
  }
  fail(advice, " (", cause, ")");
}

Library Library::fresh_copy() const {
  // The loader knows a library by its file and its name, so the copy's descriptor is never closed.
  const int copy = memfd_create("nybble-library", MFD_CLOEXEC);
  const Descriptor source(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  ssize_t count = 0;
  do {
    count = sendfile(copy, source.number(), nullptr, size_t{1} << 30);
  } while (count > 0);
  require(count == 0, "cannot copy ", path_, ": ", std::strerror(errno));
  const std::string name = str("/proc/self/fd/", copy);
  return {{&name, 1}, str("cannot load ", path_, " a second time")};
}

void* Library::find(const char* symbol) const {
  return dlsym(handle_, symbol);
}

void* Library::need(const char* symbol) const {
  void* found = find(symbol);
  require(found != nullptr, path_, " has no ", symbol, ": it is too old, or another library");
  return found;
}

}  // namespace nybble
