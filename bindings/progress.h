#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>

#include <cstdint>
#include <functional>

namespace nybble {

/// Wraps a Python callback, which may be empty, for a call that runs without the GIL. Each report
/// also lets Ctrl-C through. `on_progress` must outlive the result.
inline std::function<void(int64_t, int64_t)> interruptible(
    const std::function<void(int64_t, int64_t)>& on_progress) {
  return [&on_progress](int64_t done, int64_t total) {
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw nanobind::python_error();
    }
    if (on_progress) {
      on_progress(done, total);
    }
  };
}

}  // namespace nybble
