#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/inspect.h"
#include "compress/quantize.h"
#include "models/random_checkpoint.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Progress = std::function<void(int64_t done, int64_t total)>;

std::string quantize(const std::filesystem::path& source, const std::filesystem::path& out,
                     const std::vector<std::string>& also, const std::string& scales,
                     const Progress& on_progress) {
  const auto report_and_notice_interrupts = [&](int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw nb::python_error();
    }
    if (on_progress) {
      on_progress(done, total);
    }
  };
  const nb::gil_scoped_release released;
  return quantize_checkpoint(
      source, out,
      {.also = also, .scales = scales_named(scales), .on_progress = report_and_notice_interrupts});
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  module.def("inspect", &inspect_checkpoint, "folder"_a, ReleasesGil());
  module.def("quantize", &quantize, "source"_a, "out"_a, nb::kw_only(), "also"_a = nb::tuple(),
             "scales"_a = "search", "on_progress"_a.none() = nb::none());
  module.def("write_random_checkpoint", &write_random_checkpoint, "folder"_a, nb::kw_only(),
             "seed"_a = 0, "prediction_layer"_a = false, ReleasesGil());
}

}  // namespace nybble
