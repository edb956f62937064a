#include "engine/estimates.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

nb::dict rate_difference(const Rate& rate, const Rate& other) {
  const Rate::Difference difference = rate.minus(other);
  nb::dict figures;
  figures["difference"] = difference.value;
  figures["interval"] = difference.interval;
  figures["gained"] = difference.gained;
  figures["lost"] = difference.lost;
  figures["p_value"] = difference.p_value;
  return figures;
}

nb::dict mean_difference(const Mean& mean, const Mean& other) {
  const Mean gaps = mean.minus(other);
  nb::dict figures;
  figures["difference"] = gaps.value();
  figures["interval"] = gaps.interval();
  return figures;
}

// With these, an Evaluation can be copied, and pickled for a later comparison.

nb::tuple reduce_rate(const Rate& rate) {
  return nb::make_tuple(nb::type<Rate>(), std::tuple(rate.outcomes()));
}

nb::tuple reduce_mean(const Mean& mean) {
  return nb::make_tuple(nb::type<Mean>(), mean.parts());
}

}  // namespace

void bind_estimates(nb::module_& module) {
  nb::class_<Rate>(module, "Rate")
      .def(nb::init<std::vector<bool>>(), "outcomes"_a)
      .def_prop_ro("value", &Rate::value)
      .def_prop_ro("interval", &Rate::interval)
      .def("minus", &rate_difference, "other"_a)
      .def("__eq__", &Rate::operator==, nb::is_operator())
      .def("__reduce__", &reduce_rate);
  nb::class_<Mean>(module, "Mean")
      .def(nb::init<std::vector<double>, std::vector<int64_t>, double, double>(), "totals"_a,
           "counts"_a, "least"_a = -Mean::kUnbounded, "most"_a = Mean::kUnbounded)
      .def_prop_ro("value", &Mean::value)
      .def_prop_ro("interval", &Mean::interval)
      .def("minus", &mean_difference, "other"_a)
      .def("__eq__", &Mean::operator==, nb::is_operator())
      .def("__reduce__", &reduce_mean);
  module.def("student_quantile", &student_quantile, "degrees"_a);
}

}  // namespace nybble
