#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/rounded_inputs.h"
#include "engine/scoring.h"
#include "models/model.h"
#include "ranks.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void construct_model(Model* self, const std::filesystem::path& folder, const std::string& device,
                     const std::string& precision, int threads, const std::string& instruction_set,
                     std::optional<float> latent_norm_eps, bool trainable,
                     const std::string& activations, const MemoryOptions& memory,
                     const Division* division) {
  require(activations == "bf16" || activations == "nvfp4", "unknown activations '", activations,
          "': choose bf16 or nvfp4");
  const ModelOptions options = {.device = {.device = device,
                                           .activations = parse_precision(precision),
                                           .cpu = {threads, instruction_set}},
                                .latent_norm_epsilon = latent_norm_eps,
                                .trainable = trainable,
                                .memory = memory};
  const ModelOptions own = divided(options, division);
  new (self) Model(folder, activations == "nvfp4" ? with_rounded_inputs(own) : own);
}

std::vector<std::vector<float>> score_rows(const Model& model, std::vector<std::vector<Token>> rows,
                                           const Adapter* adapter, float temperature) {
  std::vector<Example> examples;
  examples.reserve(rows.size());
  for (std::vector<Token>& row : rows) {
    examples.push_back(Example::from(std::move(row), 1));
  }
  return score(model, examples, {.adapter = adapter, .temperature = temperature});
}

Adapter create_adapter(const Model& model, int64_t rank, float alpha,
                       const std::vector<std::string>& targets, uint64_t seed, bool rslora,
                       bool shared_outer) {
  return Adapter::create(model.adapter_base(), {rank, alpha, targets, seed, rslora, shared_outer});
}

Adapter load_adapter(const Model& model, const std::filesystem::path& folder, bool trainable) {
  return Adapter::load(model.adapter_base(), folder, trainable);
}

/// The base model's name is taken as a path, since a folder's need not be UTF-8.
void save_adapter(const Adapter& adapter, const std::filesystem::path& folder,
                  const std::filesystem::path& base_model) {
  adapter.save(folder, base_model.string());
}

void construct_memory(MemoryOptions* self, std::optional<int64_t> weight_memory,
                      std::optional<int64_t> host_memory, std::optional<Offload> offload,
                      int64_t sweep_tokens, std::optional<int> cpu_threads) {
  new (self) MemoryOptions{{weight_memory, host_memory, cpu_threads}, offload, sweep_tokens};
}

void bind_memory(nb::module_& module) {
  nb::class_<Offload>(module, "Offload")
      .def(nb::init<bool, bool, bool, bool>(), nb::kw_only(), "activations"_a = false,
           "gradients"_a = false, "optimizer"_a = false, "adapter"_a = false);
  nb::class_<MemoryOptions>(module, "Memory")
      .def("__init__", &construct_memory, nb::kw_only(), "weight_memory"_a = nb::none(),
           "host_memory"_a = nb::none(), "offload"_a = nb::none(), "sweep_tokens"_a = 0,
           "cpu_threads"_a = nb::none());
}

}  // namespace

DType parse_precision(const std::string& name) {
  require(name == "bf16" || name == "f32", "unknown precision '", name, "': choose bf16 or f32");
  return name == "f32" ? DType::f32 : DType::bf16;
}

void bind_models(nb::module_& module) {
  module.def("gpu_obstacle", &gpu_obstacle);
  bind_memory(module);

  nb::class_<Model>(module, "Model")
      .def("__init__", &construct_model, "folder"_a, nb::kw_only(), "device"_a = "auto",
           "precision"_a = "bf16", "threads"_a = 0, "instruction_set"_a = "",
           "latent_norm_eps"_a = nb::none(), "trainable"_a = false, "activations"_a = "bf16",
           "memory"_a = MemoryOptions(), "division"_a = nb::none(), ReleasesGil())
      .def_prop_ro("device", [](const Model& self) { return self.backend().device(); })
      .def_prop_ro("description", [](const Model& self) { return self.backend().description(); })
      .def_prop_ro("vocabulary", [](const Model& self) { return self.config().vocabulary; })
      .def_prop_ro("max_positions", [](const Model& self) { return self.config().max_positions; })
      .def_prop_ro("weight_bytes", &Model::weight_bytes)
      .def_prop_ro("streamed", [](const Model& self) { return self.memory().streamed; })
      .def_prop_ro("sweep_tokens", [](const Model& self) { return self.memory().sweep_tokens; })
      .def_prop_ro("peak_bytes",
                   [](const Model& self) { return self.backend().arena().peak_bytes(); })
      .def("reset_peak", [](const Model& self) { self.backend().arena().reset_peak(); })
      .def("score", &score_rows, "rows"_a, nb::kw_only(), "adapter"_a = nb::none(),
           "temperature"_a = 1.0, ReleasesGil())
      .def("save", &Model::save, "folder"_a, ReleasesGil());

  const AdapterOptions defaults;
  nb::class_<Adapter>(module, "Adapter")
      .def_static("create", &create_adapter, "model"_a, nb::kw_only(), "rank"_a = defaults.rank,
                  "alpha"_a = defaults.alpha, "targets"_a = nb::tuple(), "seed"_a = 0,
                  "rslora"_a = false, "shared_outer"_a = false, ReleasesGil())
      .def_static("load", &load_adapter, "model"_a, "folder"_a, nb::kw_only(),
                  "trainable"_a = false, ReleasesGil())
      .def("save", &save_adapter, "folder"_a, "base_model"_a, ReleasesGil())
      .def_prop_ro("parameter_count",
                   [](const Adapter& self) { return self.parameters().whole_count(); });
}

}  // namespace nybble
