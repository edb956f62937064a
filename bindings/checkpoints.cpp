#include <unistd.h>

#include <csignal>
#include <string_view>
#include <tuple>

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/inspect.h"
#include "compress/model_files.h"
#include "models/random_checkpoint.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

/// The system sends that signal for a page that a mapped file no longer has.
void end_on_bus_error(int /*number*/) {
  constexpr std::string_view kMessage =
      "\nError: a mapped file, such as the checkpoint's, was cut short or became unreadable while "
      "it was in use\n";
  std::ignore = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(1);
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  module.def("inspect", &inspect_checkpoint, "folder"_a, nb::kw_only(), "all_scales"_a = false,
             ReleasesGil());
  module.def("copy_files", &copy_files, "source"_a, "names"_a, "destination"_a, ReleasesGil());
  module.def("explain_bus_errors", [] { std::signal(SIGBUS, end_on_bus_error); });
  module.def("write_random_checkpoint", &write_random_checkpoint, "folder"_a, nb::kw_only(),
             "seed"_a = 0, "prediction_layer"_a = false, ReleasesGil());
}

}  // namespace nybble
