#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "train/grpo.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

void add_turn(Episode& episode, std::vector<Token> prompt, const Scored& completion) {
  episode.turns.push_back({std::move(prompt), {completion.tokens, completion.logprobs}});
}

void add_tokens(Episode& episode, std::vector<Token> prompt, std::vector<Token> tokens,
                std::vector<float> logprobs) {
  episode.turns.push_back({std::move(prompt), {std::move(tokens), std::move(logprobs)}});
}

void construct_loss(PolicyLoss* self, std::string_view algorithm) {
  new (self) PolicyLoss(PolicyLoss::named(algorithm));
}

void construct_batch(PolicyBatch* self, Trainer& trainer, const std::vector<Group>& groups,
                     const PolicyLoss* loss, float temperature, const Adapter* reference) {
  new (self) PolicyBatch(trainer, groups,
                         {temperature, loss != nullptr ? *loss : PolicyLoss(), reference});
}

void bind_loss(nb::module_& module) {
  nb::enum_<Averaging>(module, "Averaging")
      .value("episodes", Averaging::episodes)
      .value("tokens", Averaging::tokens)
      .value("constant", Averaging::constant);
  nb::enum_<Correction>(module, "Correction")
      .value("none", Correction::none)
      .value("truncate", Correction::truncate)
      .value("mask", Correction::mask);
  nb::class_<PolicyLoss>(module, "PolicyLoss")
      .def("__init__", &construct_loss, "algorithm"_a = "grpo")
      .def_rw("scale_advantages", &PolicyLoss::scale_advantages)
      .def_rw("averaging", &PolicyLoss::averaging)
      .def_rw("max_tokens", &PolicyLoss::max_tokens)
      .def_rw("episode_ratio", &PolicyLoss::episode_ratio)
      .def_rw("clip_weight", &PolicyLoss::clip_weight)
      .def_rw("clip_low", &PolicyLoss::clip_low)
      .def_rw("clip_high", &PolicyLoss::clip_high)
      .def_rw("mask_truncated", &PolicyLoss::mask_truncated)
      .def_rw("kl", &PolicyLoss::kl)
      .def_rw("entropy", &PolicyLoss::entropy)
      .def_rw("correction", &PolicyLoss::correction)
      .def_rw("correction_low", &PolicyLoss::correction_low)
      .def_rw("correction_high", &PolicyLoss::correction_high)
      .def("check", &PolicyLoss::check);
}

}  // namespace

void bind_policy(nb::module_& module) {
  bind_loss(module);
  nb::class_<Episode>(module, "Episode")
      .def(nb::init<>())
      .def_rw("reward", &Episode::reward)
      .def_rw("truncated", &Episode::truncated)
      .def("add_turn", &add_turn, "prompt"_a, "completion"_a)
      .def("add_tokens", &add_tokens, "prompt"_a, "tokens"_a, "logprobs"_a);

  nb::class_<GrpoMetrics>(module, "GrpoMetrics")
      .def_ro("loss", &GrpoMetrics::loss)
      .def_ro("tokens", &GrpoMetrics::tokens)
      .def_ro("gradient_norm", &GrpoMetrics::gradient_norm)
      .def_ro("reward", &GrpoMetrics::reward)
      .def_ro("logprob_gap", &GrpoMetrics::logprob_gap)
      .def_ro("entropy", &GrpoMetrics::entropy)
      .def_ro("kl", &GrpoMetrics::kl)
      .def_ro("clipped", &GrpoMetrics::clipped)
      .def_ro("corrected", &GrpoMetrics::corrected)
      .def_ro("flat_groups", &GrpoMetrics::flat_groups)
      .def_ro("policy_share", &GrpoMetrics::policy_share)
      .def_ro("kl_share", &GrpoMetrics::kl_share)
      .def_ro("entropy_share", &GrpoMetrics::entropy_share);

  nb::class_<PolicyBatch>(module, "PolicyBatch")
      .def("__init__", &construct_batch, "trainer"_a, "groups"_a, "loss"_a = nb::none(),
           nb::kw_only(), "temperature"_a = 1.0, "reference"_a = nb::none(), nb::keep_alive<1, 2>(),
           ReleasesGil())
      .def("remember_policy", &PolicyBatch::remember_policy, ReleasesGil())
      .def("gradients", &PolicyBatch::gradients, ReleasesGil())
      .def("step", &PolicyBatch::step, "learning_rate"_a, ReleasesGil());
}

}  // namespace nybble
