#include "compress/merge_report.h"

#include <cmath>
#include <iomanip>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "compress/tensor_names.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr double kLeastSurvived = 0.9;
constexpr double kMostNoise = 1;

/// Sorts the head after the decoder's layers.
constexpr int64_t kOutsideLayers = std::numeric_limits<int64_t>::max();

struct Group {
  int64_t matrices = 0;
  Survival sums;

  void add(const MergedMatrix& matrix) {
    matrices += 1;
    sums += matrix.sums;
  }

  Json described(Json row) const {
    row.update({{"matrices", matrices},
                {"update_size", sums.size()},
                {"survived", sums.survived()},
                {"noise", sums.noise()}});
    return row;
  }
};

void add_warning(const std::string& format, const Survival& sums, Json& warnings) {
  const std::string update = str("the update to the ", format, " weights (", std::setprecision(2),
                                 std::showpoint, 100 * sums.size(), "% of their size)");
  const bool quantized = format == "nvfp4" || format == "fp8";
  if (sums.survived() < kLeastSurvived) {
    warnings.push_back(str("Only ", std::lround(100 * sums.survived()), "% of ", update,
                           " survived rounding, and the rest is lost. Use the adapter unmerged, or "
                           "merge with --rounding preserving",
                           quantized ? " or --dequantize." : "."));
  } else if (quantized && sums.noise() > kMostNoise) {
    warnings.push_back(str("Rounding added noise ", std::fixed, std::setprecision(1), sums.noise(),
                           " times as large as ", update,
                           ", and may have lost some of its gain. "
                           "With --data, the report has the loss before and after. "
                           "The unmerged adapter has no noise, and "
                           "merge --dequantize adds little."));
  }
}

}  // namespace

Json merge_report(std::span<const MergedMatrix> matrices) {
  Group all;
  std::map<std::string, Group> formats;
  std::map<int64_t, Group> layers;
  for (const MergedMatrix& matrix : matrices) {
    all.add(matrix);
    formats[matrix.format].add(matrix);
    layers[layer_number(matrix.module).value_or(kOutsideLayers)].add(matrix);
  }
  Json report = all.described(Json::object());
  Json warnings = Json::array();
  for (const auto& [format, group] : formats) {
    report["formats"].push_back(group.described({{"format", format}}));
    add_warning(format, group.sums, warnings);
  }
  for (const auto& [layer, group] : layers) {
    const Json name = layer == kOutsideLayers ? Json("head") : Json(layer);
    report["layers"].push_back(group.described({{"layer", name}}));
  }
  if (all.sums.update == 0) {
    warnings.push_back("The adapter's update is zero, so merging it changed nothing.");
  }
  report["warnings"] = warnings;
  return report;
}

}  // namespace nybble
