#include "bench/bench.h"

#include <nanobind/stl/variant.h>

#include "aliases.h"
#include "bench/slice.h"
#include "bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void run_bench(const Names& parts, const nb::callable& on_row, const std::string& device,
               const std::string& precision, int threads, uint64_t seed, bool miniature,
               const std::vector<int64_t>& tokens, Count layers, Count dense_layers, Count context,
               Count rank, const Names& targets, const Names& also,
               const std::optional<MemoryOptions>& memory) {
  const DeviceOptions where{
      .device = device, .activations = parse_precision(precision), .cpu = {threads}};
  const bench::Options options{where,
                               seed,
                               miniature,
                               tokens,
                               layers,
                               dense_layers,
                               context,
                               rank,
                               targets,
                               also,
                               memory.value_or(MemoryOptions())};
  const nb::gil_scoped_release released;
  bench::run(parts, options, [&](const bench::Row& row) {
    const nb::gil_scoped_acquire acquired;
    const nb::dict figures;
    for (const bench::Figure& figure : row) {
      figures[figure.name.c_str()] = figure.value;
    }
    on_row(figures);
  });
}

struct RandomSlice {
  std::unique_ptr<Model> model;
};

void construct_slice(RandomSlice* self, int64_t layers, int64_t dense_layers, bool miniature,
                     const std::string& device, int threads, uint64_t seed) {
  require(layers > 0 && dense_layers >= 0, "a slice cannot have ", layers, " layers, ",
          dense_layers, " of them dense");
  const DeviceOptions where{.device = device, .cpu = {threads}};
  const std::shared_ptr<Backend> backend = open_backend(where);
  const bench::Slice slice({layers, dense_layers}, {}, miniature);
  require(slice.bytes() <= backend->free_bytes(), "the slice takes ", slice.bytes() >> 20,
          " MiB, and the device has ", backend->free_bytes() >> 20, " free");
  new (self)
      RandomSlice{bench::random_model(slice, backend, where.activations, {*backend, seed}, seed)};
}

}  // namespace

void bind_bench(nb::module_& module) {
  nb::class_<RandomSlice>(module, "Slice")
      .def("__init__", &construct_slice, nb::kw_only(), "layers"_a = 8, "dense_layers"_a = 0,
           "miniature"_a = false, "device"_a = "auto", "threads"_a = 0, "seed"_a = 0, ReleasesGil())
      .def_prop_ro("model", [](const RandomSlice& self) -> Model& { return *self.model; });

  module.def("bench", &run_bench, "parts"_a, "on_row"_a, nb::kw_only(), "device"_a = "auto",
             "precision"_a = "bf16", "threads"_a = 0, "seed"_a = 0, "miniature"_a = false,
             "tokens"_a = nb::tuple(), "layers"_a = nb::none(), "dense_layers"_a = nb::none(),
             "context"_a = nb::none(), "rank"_a = nb::none(), "targets"_a = nb::tuple(),
             "also"_a = nb::tuple(), "memory"_a = nb::none());
}

}  // namespace nybble
