#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compress/prediction_output.h"
#include "train/prediction.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Examples = std::vector<Example>;

void construct_trainer(PredictionTrainer* self, const Model& model, const Adapter* adapter,
                       int64_t depth, int64_t batch_tokens, uint64_t seed) {
  new (self) PredictionTrainer(model, {adapter, depth, batch_tokens}, {}, seed);
}

SftMetrics take_step(PredictionTrainer& trainer, const Examples& examples, float learning_rate) {
  return trainer.step(examples, learning_rate);
}

std::map<std::string, std::vector<float>> named_gradients(PredictionTrainer& trainer,
                                                          const Examples& examples) {
  trainer.compute_gradients(examples);
  Backend& backend = trainer.layer().model().backend();
  std::map<std::string, std::vector<float>> gradients;
  for (const Parameter& parameter : trainer.parameters().all()) {
    const Tensor sum = trainer.gradients().find(parameter.value);
    for (size_t part = 0; part < parameter.names.size(); ++part) {
      gradients[parameter.names[part]] = backend.download<float>(parameter.part(sum, part));
    }
  }
  return gradients;
}

void write_after(const PredictionTrainer& trainer, const std::function<void()>& train,
                 const std::filesystem::path& out) {
  write_with_prediction_layer(trainer.layer().model(), trainer.parameters(), out, train);
}

std::vector<std::vector<float>> score_stored_layer(const Model& model, const Examples& examples,
                                                   const Adapter* adapter, int64_t depth) {
  return score_predictions(PredictionLayer(model), examples, {adapter, depth});
}

}  // namespace

void bind_prediction(nb::module_& module) {
  const PredictionOptions defaults;
  nb::class_<PredictionTrainer>(module, "PredictionTrainer")
      .def("__init__", &construct_trainer, "model"_a, nb::kw_only(), "adapter"_a = nb::none(),
           "depth"_a = defaults.depth, "batch_tokens"_a = defaults.batch_tokens, "seed"_a = 0,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), ReleasesGil())
      .def("step", &take_step, "examples"_a, "learning_rate"_a, ReleasesGil())
      .def("gradients", &named_gradients, "examples"_a, ReleasesGil())
      .def("write_after", &write_after, "train"_a, "out"_a, ReleasesGil());
  module.def("score_predictions", &score_stored_layer, "model"_a, "examples"_a, nb::kw_only(),
             "adapter"_a = nb::none(), "depth"_a = defaults.depth, ReleasesGil());
}

}  // namespace nybble
