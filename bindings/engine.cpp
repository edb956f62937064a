#include "engine/engine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.h"
#include "engine/service.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void construct_request(Request* self, std::vector<Token> prompt, int64_t max_tokens,
                       std::vector<Token> stop_tokens, int64_t min_tokens, float temperature,
                       int64_t top_k, float top_p, float min_p, float repetition_penalty,
                       bool penalize_prompt, float frequency_penalty, float presence_penalty,
                       std::map<Token, float> logit_bias, uint64_t seed, int64_t top_logprobs,
                       std::vector<Token> logprob_tokens, std::optional<int64_t> prompt_from,
                       std::string cache_key, bool constrained, bool routed_experts,
                       bool selected_keys) {
  new (self) Request{
      .prompt = std::move(prompt),
      .max_tokens = max_tokens,
      .stop_tokens = std::move(stop_tokens),
      .sampling = {temperature, top_k, top_p, min_p, repetition_penalty, seed, penalize_prompt,
                   frequency_penalty, presence_penalty, std::move(logit_bias)},
      .min_tokens = min_tokens,
      .logprobs = {top_logprobs, std::move(logprob_tokens), prompt_from},
      .cache_key = std::move(cache_key),
      .constrained = constrained,
      .routed_experts = routed_experts,
      .selected_keys = selected_keys};
}

void bind_request(nb::module_& module) {
  module.attr("MAX_TOP_LOGPROBS") = LogprobOptions::kMostTop;
  nb::class_<Request>(module, "Request")
      .def("__init__", &construct_request, "prompt"_a, nb::kw_only(), "max_tokens"_a,
           "stop_tokens"_a = nb::tuple(), "min_tokens"_a = 0, "temperature"_a = 1.0, "top_k"_a = 0,
           "top_p"_a = 1.0, "min_p"_a = 0.0, "repetition_penalty"_a = 1.0,
           "penalize_prompt"_a = true, "frequency_penalty"_a = 0.0, "presence_penalty"_a = 0.0,
           "logit_bias"_a = nb::dict(), "seed"_a = 0, "top_logprobs"_a = 0,
           "logprob_tokens"_a = nb::tuple(), "prompt_logprobs_from"_a = nb::none(),
           "cache_key"_a = "", "constrained"_a = false, "routed_experts"_a = false,
           "selected_keys"_a = false);
}

nb::bytes bytes_of(std::span<const int32_t> values) {
  return nb::bytes(values.data(), values.size_bytes());
}

/// What a Completion and an Event have in common.
template <typename Answer>
nb::class_<Answer, Scored> answer_class(nb::module_& module, const char* name) {
  return nb::class_<Answer, Scored>(module, name)
      .def_ro("prompt", &Answer::prompt)
      .def_ro("cached_tokens", &Answer::cached_tokens)
      .def_prop_ro("verifications", [](const Answer& self) { return self.drafts.verifications; })
      .def_prop_ro("drafted", [](const Answer& self) { return self.drafts.drafted; })
      .def_prop_ro("accepted", [](const Answer& self) { return self.drafts.accepted; })
      .def_prop_ro("routed_experts",
                   [](const Answer& self) { return bytes_of(self.routed_experts); })
      .def_prop_ro("selected_keys",
                   [](const Answer& self) { return bytes_of(self.selected_keys); });
}

std::optional<std::string> finish_name(const Event& event) {
  switch (event.finish) {
    case Finish::stop:
      return "stop";
    case Finish::length:
      return "length";
    case Finish::abort:
      return "abort";
    case Finish::error:
      return "error";
    default:
      return std::nullopt;
  }
}

void bind_answers(nb::module_& module) {
  nb::class_<Scored>(module, "Scored")
      .def_ro("tokens", &Scored::tokens)
      .def_ro("logprobs", &Scored::logprobs)
      .def_ro("top", &Scored::top)
      .def_ro("chosen", &Scored::chosen);
  answer_class<Completion>(module, "Completion").def_ro("stopped", &Completion::stopped);
  answer_class<Event>(module, "Event")
      .def_ro("id", &Event::id)
      .def_prop_ro("finish", &finish_name)
      .def_ro("error", &Event::error);
}

template <typename Driver>
void construct_driver(Driver* self, const Model& model, int64_t batch_tokens, int64_t max_running,
                      int64_t cache_tokens, double memory_fraction, int64_t context_length,
                      bool fp8_cache, bool prefix_cache, bool longest_prefix_first,
                      int64_t draft_steps, std::optional<bool> overlap) {
  new (self) Driver(model, {.batch_tokens = batch_tokens,
                            .max_running = max_running,
                            .cache_tokens = cache_tokens,
                            .memory_fraction = memory_fraction,
                            .context_length = context_length,
                            .fp8_cache = fp8_cache,
                            .prefix_cache = prefix_cache,
                            .longest_prefix_first = longest_prefix_first,
                            .draft_steps = draft_steps,
                            .overlap = overlap});
}

/// An Engine or a Service, which take the same options.
template <typename Driver>
nb::class_<Driver> driver_class(nb::module_& module, const char* name) {
  const EngineOptions defaults;
  return nb::class_<Driver>(module, name)
      .def("__init__", &construct_driver<Driver>, "model"_a, nb::kw_only(),
           "batch_tokens"_a = defaults.batch_tokens, "max_running"_a = defaults.max_running,
           "cache_tokens"_a = 0, "memory_fraction"_a = 0.0, "context_length"_a = 0,
           "fp8_cache"_a = false, "prefix_cache"_a = true, "longest_prefix_first"_a = false,
           "draft_steps"_a = 0, "overlap"_a = nb::none(), nb::keep_alive<1, 2>(), ReleasesGil());
}

std::vector<Completion> generate(Engine& engine, const std::vector<Request>& requests,
                                 const Adapter* adapter,
                                 const std::optional<nb::callable>& on_token) {
  Engine::TokenCallback callback;
  if (on_token) {
    callback = [&](int64_t request, Token token) {
      const nb::gil_scoped_acquire acquired;
      return (*on_token)(request, token).is(nb::bool_(true));
    };
  }
  const nb::gil_scoped_release released;
  return engine.generate(requests, adapter, callback);
}

void allow(Service& service, int64_t id, const nb::bytes& mask) {
  std::vector<int32_t> words(mask.size() / sizeof(int32_t) + 1);
  std::memcpy(words.data(), mask.data(), mask.size());
  service.allow(id, words);
}

nb::dict stats(const Service& service) {
  const ServiceStats stats = service.stats();
  nb::dict figures;
  figures["running"] = stats.running;
  figures["waiting"] = stats.waiting;
  figures["used_tokens"] = stats.used_tokens;
  figures["cache_tokens"] = stats.cache_tokens;
  figures["paused"] = stats.paused;
  figures["step_seconds"] = stats.step_seconds;
  figures["steps"] = stats.steps;
  figures["requests"] = stats.requests;
  figures["aborted"] = stats.aborted;
  figures["failed"] = stats.failed;
  figures["preemptions"] = stats.preemptions;
  figures["prompt_tokens"] = stats.prompt_tokens;
  figures["cached_tokens"] = stats.cached_tokens;
  figures["generated_tokens"] = stats.generated_tokens;
  figures["verifications"] = stats.drafts.verifications;
  figures["drafted"] = stats.drafts.drafted;
  figures["accepted"] = stats.drafts.accepted;
  return figures;
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_request(module);
  bind_answers(module);

  driver_class<Engine>(module, "Engine")
      .def("generate", &generate, "requests"_a, nb::kw_only(), "adapter"_a = nb::none(),
           "on_token"_a = nb::none());

  driver_class<Service>(module, "Service")
      .def_prop_ro("context_length", &Service::context_length)
      .def_prop_ro("closed", &Service::closed)
      .def("check", &Service::check, "request"_a, "adapter"_a = nb::none())
      .def("submit", &Service::submit, "request"_a, "adapter"_a = nb::none())
      .def("abort", &Service::abort, "id"_a)
      .def("allow", &allow, "id"_a, "mask"_a)
      .def("fileno", &Service::descriptor)
      .def("events", &Service::take_events)
      .def("stats", &stats)
      .def("load_adapter", &Service::load_adapter, "name"_a, "folder"_a, ReleasesGil())
      .def("unload_adapter", &Service::unload_adapter, "name"_a, ReleasesGil())
      .def("pause", &Service::pause, ReleasesGil())
      .def("resume", &Service::resume, ReleasesGil())
      .def("flush_cache", &Service::flush_cache, ReleasesGil())
      .def("check_cache", &Service::check_cache, ReleasesGil())
      .def("close", &Service::close, "drain"_a = true, ReleasesGil());
}

}  // namespace nybble
