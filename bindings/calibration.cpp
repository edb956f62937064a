#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/comparison.h"
#include "compress/data_calibrator.h"
#include "compress/pass_team.h"
#include "compress/rounded_inputs.h"
#include "passes.h"
#include "progress.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Sequences = std::vector<std::vector<Token>>;
using OnProgress = std::function<void(int64_t done, int64_t total)>;

std::unique_ptr<Calibrator> calibrator(Sequences sequences, int64_t span, const std::string& device,
                                       const std::string& precision, int threads,
                                       std::optional<float> latent_norm_eps,
                                       std::optional<int64_t> weight_memory,
                                       const OnProgress& on_progress, const Communicator* ranks,
                                       const std::function<void()>& summon) {
  // The calibrator outlives this call, so it keeps a copy of the callback.
  const auto report = [on_progress](int64_t done, int64_t total) {
    interruptible(on_progress)(done, total);
  };
  const ModelOptions model =
      pass_options(device, precision, threads, latent_norm_eps, weight_memory, ranks);
  return calibrate_on(std::move(sequences),
                      {.model = model, .span = span, .on_progress = report, .summon = summon});
}

nb::dict compare(const std::filesystem::path& reference, const std::filesystem::path& candidate,
                 const Sequences& sequences, const std::string& device,
                 const std::string& precision, int threads, std::optional<float> latent_norm_eps,
                 std::optional<int64_t> weight_memory, const OnProgress& on_progress) {
  const LayerPassOptions options = {
      .model = pass_options(device, precision, threads, latent_norm_eps, weight_memory),
      .on_progress = interruptible(on_progress)};
  DivergenceSummary summary;
  {
    const nb::gil_scoped_release released;
    summary = compare_checkpoints(reference, candidate, sequences, options);
  }
  return as_dict(summary);
}

nb::list saturation(const Model& model) {
  nb::list layers;
  for (const Saturation& layer : saturation_of(model)) {
    nb::dict row;
    row["module"] = layer.module;
    row["input_scale"] = layer.input_scale;
    row["blocks"] = layer.blocks;
    row["saturated"] = layer.saturated;
    layers.append(row);
  }
  return layers;
}

}  // namespace

void bind_calibration(nb::module_& module) {
  module.def("calibrator", &calibrator, "sequences"_a, nb::kw_only(),
             "span"_a = CalibrationOptions().span, "device"_a = "auto", "precision"_a = "bf16",
             "threads"_a = 0, "latent_norm_eps"_a = nb::none(), "weight_memory"_a = nb::none(),
             "on_progress"_a.none() = nb::none(), "ranks"_a = nb::none(),
             "summon"_a.none() = nb::none());
  module.def("assist_pass", &assist_pass, "ranks"_a, ReleasesGil());
  module.def("compare_checkpoints", &compare, "reference"_a, "candidate"_a, "sequences"_a,
             nb::kw_only(), "device"_a = "auto", "precision"_a = "bf16", "threads"_a = 0,
             "latent_norm_eps"_a = nb::none(), "weight_memory"_a = nb::none(),
             "on_progress"_a.none() = nb::none());
  module.def("saturation", &saturation, "model"_a);
}

}  // namespace nybble
