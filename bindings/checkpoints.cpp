#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "compress/inspect.h"
#include "models/random_checkpoint.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {

void bind_checkpoints(nb::module_& module) {
  module.def("inspect", &inspect_checkpoint, "folder"_a, nb::kw_only(), "all_scales"_a = false,
             ReleasesGil());
  module.def("write_random_checkpoint", &write_random_checkpoint, "folder"_a, nb::kw_only(),
             "seed"_a = 0, "prediction_layer"_a = false, ReleasesGil());
}

}  // namespace nybble
