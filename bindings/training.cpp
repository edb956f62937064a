#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "train/health.h"
#include "train/sft.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Examples = std::vector<Example>;
using NamedGradients = std::map<std::string, std::vector<float>>;
using Path = std::filesystem::path;

void construct_example(Example* self, std::vector<Token> tokens, const std::vector<bool>& trained) {
  require(tokens.size() == trained.size(), "an example has ", tokens.size(), " tokens but ",
          trained.size(), " marks");
  std::vector<int32_t> targets;
  for (int32_t position = 1; position < std::ssize(trained); ++position) {
    if (trained[position]) {
      targets.push_back(position);
    }
  }
  new (self) Example{std::move(tokens), std::move(targets)};
}

void construct_trainer(Trainer* self, Model& model, Adapter* adapter, Parameters* parameters,
                       float beta1, float beta2, float epsilon, float weight_decay,
                       float max_gradient_norm, int64_t batch_tokens, bool recompute,
                       const std::string& optimizer_state, bool skip_non_finite) {
  const AdamWOptions optimizer{beta1,
                               beta2,
                               epsilon,
                               weight_decay,
                               max_gradient_norm,
                               parse_moment_storage(optimizer_state)};
  const TrainerOptions options{optimizer, batch_tokens, recompute, skip_non_finite};
  if (parameters != nullptr) {
    new (self) Trainer(model, adapter, *parameters, options);
  } else {
    new (self) Trainer(model, adapter, options);
  }
}

SftMetrics take_sft_step(Trainer& trainer, const Examples& examples, float learning_rate) {
  return sft_step(trainer, examples, learning_rate);
}

double measure_sft_loss(const Trainer& trainer, const Examples& examples) {
  return sft_loss(trainer, examples);
}

NamedGradients named_sft_gradients(Trainer& trainer, const Examples& examples) {
  sft_gradients(trainer, examples);
  return trainer.whole_gradients();
}

/// loss(index, logprobs, entropies) gives the derivatives by those two; the second may be empty.
void forward_backward(Trainer& trainer, const Examples& examples, const nb::callable& loss,
                      float temperature, bool entropy_gradients) {
  using Floats = std::vector<float>;
  const auto derive = [&](size_t index, TargetScores scores, TargetGradients gradients) {
    const nb::gil_scoped_acquire acquired;
    const auto [by_logprob, by_entropy] = nb::cast<std::pair<Floats, Floats>>(
        loss(index, Floats(scores.logprobs.begin(), scores.logprobs.end()),
             Floats(scores.entropies.begin(), scores.entropies.end())));
    const size_t count = scores.logprobs.size();
    require(by_logprob.size() == count && (by_entropy.empty() || by_entropy.size() == count),
            "the loss must give a derivative for each of the ", count,
            " trained tokens of example ", index + 1);
    std::ranges::copy(by_logprob, gradients.logprobs.begin());
    std::ranges::copy(by_entropy, gradients.entropies.begin());
  };
  const nb::gil_scoped_release released;
  trainer.add_gradients(examples, temperature, derive, entropy_gradients);
}

void bind_records(nb::module_& module) {
  nb::class_<Example>(module, "Example")
      .def("__init__", &construct_example, "tokens"_a, "trained"_a);

  const nb::class_<Parameters> parameters(module, "Parameters");

  nb::class_<SftMetrics>(module, "SftMetrics")
      .def_ro("loss", &SftMetrics::loss)
      .def_ro("tokens", &SftMetrics::tokens)
      .def_ro("gradient_norm", &SftMetrics::gradient_norm);
}

}  // namespace

MomentStorage parse_moment_storage(const std::string& name) {
  if (name == "bf16") {
    return MomentStorage::bf16;
  }
  require(name == "f32" || name == "host", "unknown optimizer state '", name,
          "': choose f32, bf16 or host");
  return name == "host" ? MomentStorage::host : MomentStorage::f32;
}

void bind_training(nb::module_& module) {
  bind_records(module);

  const TrainerOptions options;
  const AdamWOptions adam;
  const auto save = [](Trainer& self, const Path& file) { self.optimizer().save(file); };
  const auto load = [](Trainer& self, const Path& file) { self.optimizer().load(file); };
  nb::class_<Trainer>(module, "Trainer")
      .def("__init__", &construct_trainer, "model"_a, "adapter"_a.none(), nb::kw_only(),
           "parameters"_a = nb::none(), "beta1"_a = adam.beta1, "beta2"_a = adam.beta2,
           "epsilon"_a = adam.epsilon, "weight_decay"_a = adam.weight_decay,
           "max_gradient_norm"_a = adam.max_gradient_norm, "batch_tokens"_a = options.batch_tokens,
           "recompute"_a = options.recompute, "optimizer_state"_a = "f32",
           "skip_non_finite"_a = false, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>())
      .def_prop_ro("steps", [](Trainer& self) { return self.optimizer().steps(); })
      .def("sft_step", &take_sft_step, "examples"_a, "learning_rate"_a, ReleasesGil())
      .def("sft_loss", &measure_sft_loss, "examples"_a, ReleasesGil())
      .def("sft_gradients", &named_sft_gradients, "examples"_a, ReleasesGil())
      .def_prop_ro("fault", &Trainer::fault)
      .def("forward_backward", &forward_backward, "examples"_a, "loss"_a, nb::kw_only(),
           "temperature"_a = 1.0, "entropy_gradients"_a = false)
      .def("gradients", &Trainer::whole_gradients, ReleasesGil())
      .def("update", &Trainer::update, "learning_rate"_a, ReleasesGil())
      .def("save_state", save, "file"_a, ReleasesGil())
      .def("load_state", load, "file"_a, ReleasesGil());

  nb::class_<HealthWatch>(module, "HealthWatch")
      .def(nb::init())
      .def_ro_static("window", &HealthWatch::kWindow)
      .def("add", &HealthWatch::add, "line"_a)
      .def_prop_ro("warnings", &HealthWatch::warnings);
  bind_policy(module);
}

}  // namespace nybble
