#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>

#include <functional>

namespace nybble {

/// Wraps a Python callback, which may be empty, for a call that runs without the GIL. Each report
/// also lets Ctrl-C through. `on_progress` must outlive the result.
template <typename... Arguments>
std::function<void(Arguments...)> interruptible(
    const std::function<void(Arguments...)>& on_progress) {
  return [&on_progress](Arguments... arguments) {
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw nanobind::python_error();
    }
    if (on_progress) {
      on_progress(arguments...);
    }
  };
}

}  // namespace nybble
