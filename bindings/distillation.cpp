#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "progress.h"
#include "ranks.h"
#include "train/distill.h"
#include "train/parameter_file.h"
#include "train/student.h"
#include "train/top_logits.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

using Examples = std::vector<Example>;
using Path = std::filesystem::path;

void construct_student(Student* self, const Path& folder, const Model* teacher, bool trains_routers,
                       const std::string& device, const std::string& precision, int threads,
                       std::optional<float> latent_norm_eps, const MemoryOptions& memory,
                       const Division* division) {
  const ModelOptions options{
      .device = {.device = device, .activations = parse_precision(precision), .cpu = {threads}},
      .latent_norm_epsilon = latent_norm_eps,
      .memory = memory};
  new (self) Student(folder, divided(options, division), teacher, trains_routers);
}

void save_routers(Student& student, const Path& file) {
  save_parameters(student.model().backend(), student.routers(), file);
}

void load_routers(Student& student, const Path& file) {
  load_parameters(student.model().backend(), student.routers(), file);
}

void construct_live(LiveTeacher* self, const Model& model, const Adapter* adapter) {
  new (self) LiveTeacher({&model, adapter});
}

void construct_cached(CachedTeacher* self, const Path& file, const Examples& examples,
                      int64_t vocabulary, std::optional<uint64_t> teacher_id) {
  new (self) CachedTeacher(file, examples, vocabulary, teacher_id);
}

void write_logits(const Model& teacher, const Examples& examples, const Path& file, int64_t top_k,
                  uint64_t teacher_id, int64_t batch_tokens,
                  const std::function<void(int64_t, int64_t)>& on_progress) {
  write_top_logits({&teacher}, examples, file,
                   {top_k, teacher_id, batch_tokens, interruptible(on_progress)});
}

Divergences take_gradients(Trainer& trainer, const Teacher& teacher, const Examples& examples) {
  return distill_gradients(trainer, teacher, examples);
}

Divergences measure(const Model& student, const Teacher& teacher, const Examples& examples,
                    const Adapter* adapter, int64_t batch_tokens) {
  return distill_loss({&student, adapter}, teacher, examples, batch_tokens);
}

}  // namespace

void bind_distillation(nb::module_& module) {
  nb::class_<Student>(module, "Student")
      .def("__init__", &construct_student, "folder"_a, "teacher"_a.none(), nb::kw_only(),
           "trains_routers"_a = false, "device"_a = "auto", "precision"_a = "bf16", "threads"_a = 0,
           "latent_norm_eps"_a = nb::none(), "memory"_a = MemoryOptions(),
           "division"_a = nb::none(), ReleasesGil())
      .def_prop_ro("model", &Student::model)
      .def_prop_ro("routers", &Student::routers)
      .def_prop_ro("router_scale", &Student::router_scale)
      .def("save_routers", &save_routers, "file"_a, ReleasesGil())
      .def("load_routers", &load_routers, "file"_a, ReleasesGil());

  const nb::class_<Teacher> teacher(module, "Teacher");
  nb::class_<LiveTeacher, Teacher>(module, "LiveTeacher")
      .def("__init__", &construct_live, "model"_a, "adapter"_a = nb::none(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>());
  nb::class_<CachedTeacher, Teacher>(module, "CachedTeacher")
      .def("__init__", &construct_cached, "file"_a, "examples"_a, "vocabulary"_a,
           "teacher_id"_a = nb::none(), ReleasesGil())
      .def_prop_ro("top_k", &CachedTeacher::top_k)
      .def_prop_ro("teacher_id", &CachedTeacher::teacher_id);

  const TopLogitsOptions defaults;
  module.def("check_student", &check_student, "folder"_a, nb::kw_only(), "trains_routers"_a,
             ReleasesGil());
  module.def("weights_digest", &weights_digest, "folder"_a, ReleasesGil());
  module.def("write_top_logits", &write_logits, "teacher"_a, "examples"_a, "file"_a, nb::kw_only(),
             "top_k"_a = defaults.top_k, "teacher_id"_a = 0,
             "batch_tokens"_a = defaults.batch_tokens, "on_progress"_a.none() = nb::none(),
             ReleasesGil());
  module.def("distill_gradients", &take_gradients, "trainer"_a, "teacher"_a, "examples"_a,
             ReleasesGil());
  module.def("distill_loss", &measure, "student"_a, "teacher"_a, "examples"_a, nb::kw_only(),
             "adapter"_a = nb::none(), "batch_tokens"_a = defaults.batch_tokens, ReleasesGil());
}

}  // namespace nybble
