#include "compress/quantize.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/calibrator.h"
#include "compress/nvfp4_export.h"
#include "core/error.h"
#include "progress.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

std::string quantize(const std::filesystem::path& source, const std::filesystem::path& out,
                     const std::string& recipe, const std::vector<std::string>& also,
                     const std::string& scales, const std::optional<std::string>& format,
                     bool weight_only, bool unit_expert_scales, Calibrator* calibrator, int threads,
                     int64_t shard_bytes, const OnProgress& on_progress) {
  require(threads >= 0, "threads is ", threads, ": give 0 for every core, or a number of them");
  require(shard_bytes > 0, "the shard size must be positive, not ", shard_bytes);
  const QuantizeOptions options = {
      .recipe = recipe_named(recipe),
      .also = also,
      .scales = scales_named(scales),
      .format = format ? std::optional(format_named(*format)) : std::nullopt,
      .weight_only = weight_only,
      .unit_expert_scales = unit_expert_scales,
      .calibrator = calibrator,
      .threads = threads,
      .shards = {.shard_bytes = shard_bytes},
      .on_progress = interruptible(on_progress)};
  const nb::gil_scoped_release released;
  return quantize_checkpoint(source, out, options);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  const nb::class_<Calibrator> calibrator(module, "Calibrator");
  module.def("quantize", &quantize, "source"_a, "out"_a, nb::kw_only(), "recipe"_a = "auto",
             "also"_a = nb::tuple(), "scales"_a = "search", "format"_a.none() = nb::none(),
             "weight_only"_a = false, "unit_expert_scales"_a = false,
             "calibrator"_a.none() = nb::none(), "threads"_a = 0,
             "shard_bytes"_a = ShardOptions().shard_bytes, "on_progress"_a.none() = nb::none());
}

}  // namespace nybble
