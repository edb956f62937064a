#include <filesystem>

#include "bindings.h"
#include "core/error.h"

namespace nb = nanobind;

NB_MODULE(_core, module) {
  // Objects that another library keeps alive at exit are no fault of the user's.
  nb::set_leak_warnings(false);
  module.attr("__version__") = NYBBLE_VERSION;
  const nb::exception<nybble::Error> error(module, "Error");
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::filesystem::filesystem_error& failure) {
      PyErr_SetString(PyExc_OSError, failure.what());
    }
  });
  nybble::bind_ranks(module);
  nybble::bind_models(module);
  nybble::bind_engine(module);
  nybble::bind_training(module);
  nybble::bind_remote(module);
  nybble::bind_packing(module);
  nybble::bind_divergence(module);
  nybble::bind_distillation(module);
  nybble::bind_checkpoints(module);
  nybble::bind_prediction(module);
  nybble::bind_merging(module);
  nybble::bind_quantize(module);
  nybble::bind_calibration(module);
  nybble::bind_prune(module);
  nybble::bind_plan(module);
  nybble::bind_bench(module);
  nybble::bind_games(module);
  nybble::bind_text(module);
}
