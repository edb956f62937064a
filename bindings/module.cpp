#include <filesystem>
#include <string>

#include "bindings.h"
#include "core/error.h"

namespace nb = nanobind;

namespace {

/// A message may quote a path or a file, whose bytes need not be UTF-8.
void set_error(PyObject* type, const std::string& message) {
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(type, text.ptr());
}

void translate(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const nybble::Error& failure) {
    set_error(static_cast<PyObject*>(error_type), failure.what());
  } catch (const std::filesystem::filesystem_error& failure) {
    set_error(PyExc_OSError, failure.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // Objects that another library keeps alive at exit are no fault of the user's.
  nb::set_leak_warnings(false);
  module.attr("__version__") = NYBBLE_VERSION;
  const nb::exception<nybble::Error> error(module, "Error");
  nb::register_exception_translator(translate, error.ptr());
  nybble::bind_ranks(module);
  nybble::bind_models(module);
  nybble::bind_engine(module);
  nybble::bind_training(module);
  nybble::bind_remote(module);
  nybble::bind_packing(module);
  nybble::bind_divergence(module);
  nybble::bind_estimates(module);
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
