#include "engine/engine.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void construct_request(Request* self, std::vector<Token> prompt, int64_t max_tokens,
                       std::vector<Token> stop_tokens, float temperature, int64_t top_k,
                       float top_p, float min_p, float repetition_penalty, uint64_t seed) {
  new (self) Request{std::move(prompt),
                     max_tokens,
                     std::move(stop_tokens),
                     {temperature, top_k, top_p, min_p, repetition_penalty, seed}};
}

void construct_engine(Engine* self, const Model& model, int64_t batch_tokens, int64_t max_running,
                      int64_t cache_tokens) {
  new (self) Engine(model, {batch_tokens, max_running, cache_tokens});
}

std::vector<Completion> generate(Engine& engine, const std::vector<Request>& requests,
                                 const Adapter* adapter, const Engine::TokenCallback& on_token) {
  return engine.generate(requests, adapter, on_token);
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def("__init__", &construct_request, "prompt"_a, nb::kw_only(), "max_tokens"_a,
           "stop_tokens"_a = nb::tuple(), "temperature"_a = 1.0, "top_k"_a = 0, "top_p"_a = 1.0,
           "min_p"_a = 0.0, "repetition_penalty"_a = 1.0, "seed"_a = 0);

  nb::class_<Completion>(module, "Completion")
      .def_ro("tokens", &Completion::tokens)
      .def_ro("logprobs", &Completion::logprobs)
      .def_ro("stopped", &Completion::stopped);

  const EngineOptions defaults;
  nb::class_<Engine>(module, "Engine")
      .def("__init__", &construct_engine, "model"_a, nb::kw_only(),
           "batch_tokens"_a = defaults.batch_tokens, "max_running"_a = defaults.max_running,
           "cache_tokens"_a = defaults.cache_tokens, nb::keep_alive<1, 2>())
      .def("generate", &generate, "requests"_a, nb::kw_only(), "adapter"_a = nb::none(),
           "on_token"_a = nb::none(), ReleasesGil());
}

}  // namespace nybble
