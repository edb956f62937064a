#include "engine/divergence.h"

#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "passes.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

/// Every token of a plain row is a target, but for the first.
using Row = std::variant<Example, std::vector<Token>>;

std::vector<Divergences> compare(const Model& reference, const Model& candidate,
                                 std::vector<Row> rows, const Adapter* reference_adapter,
                                 const Adapter* adapter, int64_t batch_tokens) {
  std::vector<Example> examples;
  examples.reserve(rows.size());
  for (Row& row : rows) {
    auto* tokens = std::get_if<std::vector<Token>>(&row);
    examples.push_back(tokens != nullptr ? Example::from(std::move(*tokens), 1)
                                         : std::get<Example>(std::move(row)));
  }
  return divergences({&reference, reference_adapter}, {&candidate, adapter}, examples,
                     batch_tokens);
}

nb::dict summary_of(const std::vector<Divergences>& parts) {
  return as_dict(summarize(parts));
}

}  // namespace

void bind_divergence(nb::module_& module) {
  nb::class_<Divergences>(module, "Divergences")
      .def_ro("kl", &Divergences::kl)
      .def_ro("reference_logprobs", &Divergences::reference_logprobs)
      .def_ro("logprobs", &Divergences::logprobs)
      .def_ro("agreements", &Divergences::agreements);

  module.def("divergences", &compare, "reference"_a, "candidate"_a, "examples"_a, nb::kw_only(),
             "reference_adapter"_a = nb::none(), "adapter"_a = nb::none(), "batch_tokens"_a = 4096,
             ReleasesGil());
  module.def("summarize_divergences", &summary_of, "parts"_a);
}

}  // namespace nybble
