// The values that rank 0 sends with its calls, as bytes.

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "comm/wire.h"
#include "engine/request_fields.h"
#include "train/episode.h"
#include "train/policy_loss.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {

// Not in the unnamed namespace, where a lookup by the argument's type would not find them.

static auto fields(Example& example) {
  auto& [tokens, targets] = example;
  return std::tie(tokens, targets);
}

static auto fields(Turn& turn) {
  auto& [prompt, completion] = turn;
  return std::tie(prompt, completion);
}

static auto fields(Episode& episode) {
  auto& [turns, reward, truncated] = episode;
  return std::tie(turns, reward, truncated);
}

namespace {

template <typename Record>
void bind_record(nb::module_& module) {
  const auto pack = [](const Record& record) {
    const std::string bytes = wire::pack(record);
    return nb::bytes(bytes.data(), bytes.size());
  };
  const auto unpack = [](const nb::type_object_t<Record>& /*kind*/, const nb::bytes& bytes) {
    return wire::unpack<Record>({bytes.c_str(), bytes.size()});
  };
  module.def("pack_record", pack, "record"_a);
  module.def("unpack_record", unpack, "kind"_a, "packed"_a);
}

}  // namespace

void bind_packing(nb::module_& module) {
  bind_record<Example>(module);
  bind_record<Request>(module);
  bind_record<Episode>(module);
  bind_record<PolicyLoss>(module);
  bind_record<MemoryOptions>(module);
}

}  // namespace nybble
