#include "ranks.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include "aliases.h"
#include "bindings.h"
#include "comm/connect.h"
#include "comm/self_test.h"
#include "comm/transport.h"
#include "models/sharding.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

constexpr Crew::Channel kCalls = Crew::Channel::calls;

void construct_seat(Seat* self, std::string host, int port, int nodes, int node, int place,
                    std::string token, std::string build) {
  new (self) Seat{{std::move(host), port}, nodes, node, place, std::move(token), std::move(build)};
}

void send(Crew& crew, const nb::bytes& message) {
  crew.send(kCalls, {message.c_str(), message.size()});
}

std::optional<nb::bytes> receive(Crew& crew) {
  std::optional<std::string> message;
  {
    const nb::gil_scoped_release released;
    message = crew.receive(kCalls);
  }
  return message ? std::optional(nb::bytes(message->data(), message->size())) : std::nullopt;
}

void bind_crew(nb::module_& module) {
  nb::class_<Seat>(module, "Seat")
      .def("__init__", &construct_seat, "host"_a, "port"_a, nb::kw_only(), "nodes"_a, "node"_a,
           "place"_a, "token"_a, "build"_a);

  nb::class_<Crew>(module, "Crew")
      .def_static("lead", &Crew::lead, "seat"_a, "size"_a, "timeout"_a, ReleasesGil())
      .def_static("join", &Crew::join, "seat"_a, ReleasesGil())
      .def_prop_ro("rank", &Crew::rank)
      .def_prop_ro("size", &Crew::size)
      .def_prop_ro("port", &Crew::port)
      .def_prop_ro("fault", &Crew::fault)
      .def("assembled", &Crew::assembled, "seconds"_a, ReleasesGil())
      .def("send", &send, "message"_a)
      .def("receive", &receive)
      .def(
          "collect", [](Crew& self) { return self.collect(kCalls); }, ReleasesGil())
      .def("set_error", &Crew::set_error, "error"_a)
      .def("fail_here", &Crew::fail_here, "error"_a)
      .def("fail_job", &Crew::fail_job, "fault"_a)
      .def("ask_to_stop", &Crew::ask_to_stop)
      .def("await_stop", &Crew::await_stop, ReleasesGil())
      .def("close", &Crew::close);

  nb::class_<Mpi>(module, "Mpi")
      .def_static(
          "launched", [](const Names& libraries) { return Mpi::launched(libraries); },
          "libraries"_a, ReleasesGil())
      .def("broadcast", &Mpi::broadcast, "text"_a, ReleasesGil())
      .def("finalize", &Mpi::finalize, ReleasesGil())
      .def("exit", &Mpi::exit, ReleasesGil());
}

Communicator connect_ranks(const std::shared_ptr<Crew>& crew, const std::string& device,
                           const std::string& precision, int threads, const Names& mpi_libraries,
                           const Names& nccl_libraries, const std::shared_ptr<Mpi>& launched) {
  const DeviceOptions own = {
      .device = device, .activations = parse_precision(precision), .cpu = {threads}};
  return connect(crew, {own, mpi_libraries, nccl_libraries, launched});
}

/// Returns the layout with its zeros chosen.
std::tuple<int, int, int> check_layout(const std::filesystem::path& folder, int ranks, int tp,
                                       int ep, int etp, int stages) {
  const ModelConfig config = read_model_config(folder);
  try {
    cut_into_stages(config, stages);
    const Layout layout = fit_layout(config, {tp, ep, etp}, ranks / stages);
    return {layout.tp, layout.ep, layout.etp};
  } catch (const Error& error) {
    fail(folder.string(), ": ", error.what());  // a command may have two models
  }
}

void construct_division(Division* self, const Communicator& ranks, int tp, int ep, int etp,
                        int stages) {
  new (self) Division{ranks, {tp, ep, etp}, stages};
}

}  // namespace

void bind_ranks(nb::module_& module) {
  bind_crew(module);

  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("description", &Communicator::description)
      .def_prop_ro("device", [](const Communicator& self) { return self.backend()->device(); })
      .def_prop_ro("sharers", [](const Communicator& self) { return self.transport()->sharers(); })
      .def_prop_ro("sent_bytes", [](const Communicator& self) { return self.traffic().sent_bytes; })
      .def_prop_ro("received_bytes",
                   [](const Communicator& self) { return self.traffic().received_bytes; })
      .def("self_test", &self_test, ReleasesGil());
  nb::class_<Division>(module, "Division")
      .def("__init__", &construct_division, "ranks"_a, nb::kw_only(), "tp"_a, "ep"_a, "etp"_a,
           "stages"_a)
      .def_ro("ranks", &Division::ranks);

  module.def("connect", &connect_ranks, "crew"_a, nb::kw_only(), "device"_a, "precision"_a,
             "threads"_a, "mpi_libraries"_a, "nccl_libraries"_a, "launched"_a.none(),
             ReleasesGil());
  module.def(
      "fewest_ranks", [](int tp, int ep, int etp) { return Layout{tp, ep, etp}.fewest_ranks(); },
      "tp"_a, "ep"_a, "etp"_a);
  module.def("check_layout", &check_layout, "folder"_a, "ranks"_a, nb::kw_only(), "tp"_a, "ep"_a,
             "etp"_a, "stages"_a);
}

}  // namespace nybble
