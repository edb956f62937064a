#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "remote/identity.h"
#include "remote/round.h"
#include "remote/sglang_adapter.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {

void bind_remote(nb::module_& module) {
  module.def("checkpoint_digest", &checkpoint_digest, "folder"_a, ReleasesGil());
  module.def("write_sglang_adapter", &write_sglang_adapter, "folder"_a, "pickle"_a, ReleasesGil());

  nb::class_<Probe>(module, "Probe")
      .def(nb::init<std::vector<Token>, std::vector<float>>(), "tokens"_a, "logprobs"_a)
      .def("body", &Probe::body)
      .def("difference", &Probe::difference, "reply"_a);

  nb::class_<Bundle>(module, "Bundle").def_ro("server", &Bundle::server);

  const auto deal = [](const Round& self, const std::vector<double>& places, int64_t servers) {
    return self.deal(places, servers);
  };
  nb::class_<Round>(module, "Round")
      .def(nb::init<std::vector<Request>, int64_t>(), "requests"_a, "vocabulary"_a)
      .def("deal", deal, "places"_a, "servers"_a)
      .def("redeal", &Round::redeal, "bundle"_a, "servers"_a)
      .def("body", &Round::body, "bundle"_a, "adapter"_a, nb::kw_only(), "raw_seed"_a)
      .def("receive", &Round::receive, "bundle"_a, "reply"_a)
      .def("completions", &Round::completions, nb::rv_policy::copy);
}

}  // namespace nybble
