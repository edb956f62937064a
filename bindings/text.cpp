#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/json_limits.h"
#include "text/loop_guard.h"
#include "text/reply_parser.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void construct_parser(ReplyParser* self, bool reasoning, bool starts_in_reasoning,
                      std::optional<CallFormat> call_format, std::string_view tools) {
  new (self) ReplyParser({reasoning, starts_in_reasoning, call_format, Tools(tools)});
}

}  // namespace

void bind_text(nb::module_& module) {
  for (const auto& [name, check] :
       {std::pair{"check_json", &check_json}, {"check_json_depth", &check_json_depth}}) {
    module.def(
        name,
        [check](const nb::bytes& data, std::string_view what) {
          check({data.c_str(), data.size()}, what);
        },
        "data"_a, "what"_a);
  }

  nb::enum_<CallFormat>(module, "CallFormat")
      .value("GLM", CallFormat::kGlm)
      .value("QWEN", CallFormat::kQwen)
      .value("QWEN_CODER", CallFormat::kQwenCoder);

  nb::class_<ToolCall>(module, "ToolCall")
      .def_ro("index", &ToolCall::index)
      .def_ro("name", &ToolCall::name)
      .def_ro("arguments", &ToolCall::arguments);

  nb::class_<Reply>(module, "Reply")
      .def_ro("reasoning", &Reply::reasoning)
      .def_ro("content", &Reply::content)
      .def_ro("calls", &Reply::calls);

  nb::class_<ReplyParser>(module, "ReplyParser")
      .def("__init__", &construct_parser, nb::kw_only(), "reasoning"_a = false,
           "starts_in_reasoning"_a = false, "call_format"_a = nb::none(), "tools"_a = "[]")
      .def("feed", &ReplyParser::feed, "text"_a)
      .def("finish", &ReplyParser::finish, "text"_a = "")
      .def_prop_ro("in_reasoning", &ReplyParser::in_reasoning)
      .def_prop_ro("call_count", &ReplyParser::call_count);

  nb::class_<LoopGuard>(module, "LoopGuard")
      .def(nb::init<>())
      .def("feed", &LoopGuard::feed, "text"_a)
      .def_prop_ro("reason", &LoopGuard::reason)
      .def_prop_ro("offset", &LoopGuard::offset);
}

}  // namespace nybble
