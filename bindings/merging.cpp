#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "compress/merge.h"
#include "core/error.h"
#include "progress.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Path = std::filesystem::path;

std::optional<MergeRounding> parse_rounding(const std::string& name) {
  if (name == "auto") {
    return std::nullopt;
  }
  require(name == "nearest" || name == "preserving", "unknown rounding '", name,
          "': choose auto, nearest or preserving");
  return name == "nearest" ? MergeRounding::nearest : MergeRounding::preserving;
}

std::string merge(const Path& source, const Path& adapter, const Path& out,
                  const std::string& rounding, bool dequantize, int threads,
                  const OnProgress& on_progress) {
  return merge_adapter(source, adapter, out,
                       {.rounding = parse_rounding(rounding),
                        .dequantize = dequantize,
                        .threads = threads,
                        .on_progress = interruptible(on_progress)});
}

std::string write_routers(const Path& source, const Path& routers, const Path& out,
                          const OnProgress& on_progress) {
  return replace_routers(source, routers, out, interruptible(on_progress));
}

}  // namespace

void bind_merging(nb::module_& module) {
  module.def("merge", &merge, "source"_a, "adapter"_a, "out"_a, nb::kw_only(),
             "rounding"_a = "auto", "dequantize"_a = false, "threads"_a = 0,
             "on_progress"_a.none() = nb::none(), ReleasesGil());
  module.def("replace_routers", &write_routers, "source"_a, "routers"_a, "out"_a, nb::kw_only(),
             "on_progress"_a.none() = nb::none(), ReleasesGil());
}

}  // namespace nybble
