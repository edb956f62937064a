#include "train/student.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "models/family.h"
#include "models/inventory.h"
#include "models/sharding.h"
#include "nn/shared_weights.h"
#include "nn/streamed_weights.h"

namespace nybble {
namespace {

DType activations_of(const ModelOptions& options, const Model* teacher) {
  return teacher != nullptr ? teacher->context().activations : options.device.activations;
}

void require_routers(const std::filesystem::path& folder, const ModelConfig& config, bool needed) {
  require(!needed || std::ranges::count(config.mixture.layers, true) > 0, folder.string(),
          " has no experts, and so no router to train: use --train lora");
}

/// Whether the teacher holds its weights, cut as the student's will be.
bool can_lend(const Model& teacher, const std::filesystem::path& folder,
              const ModelOptions& options) {
  const Layout layout = fit_layout(read_model_config(folder), options.layout, options.ranks.size());
  return teacher.adapter_base().checkpoint != nullptr && !teacher.memory().streamed &&
         layout == teacher.shard().layout;
}

ModelOptions sharing(const std::filesystem::path& folder, ModelOptions options,
                     const Model* teacher, Parameters* routers) {
  require(!options.trainable, "a student's weights are frozen, but for its routers");
  const AdapterBase theirs = teacher != nullptr ? teacher->adapter_base() : AdapterBase();
  options.backend = theirs.backend;
  if (teacher != nullptr && options.ranks.size() == 1) {
    options.ranks = teacher->shard().ranks;
    options.layout = teacher->shard().layout;
  }
  options.device.activations = activations_of(options, teacher);
  const bool lends = teacher != nullptr && can_lend(*teacher, folder, options);
  options.load_weights = [=, limits = among(options.ranks, options.memory.weights)](
                             Backend& backend, const Checkpoint& checkpoint,
                             const TensorTable& table) {
    const Donor donor{lends ? &teacher->weights() : nullptr, theirs.checkpoint.get(),
                      theirs.table.get()};
    const SharedLoad shared(backend, checkpoint, table, lends ? &donor : nullptr, routers);
    auto source = std::make_unique<CheckpointSource>(backend, checkpoint, routers);
    std::unique_ptr<WeightStore> streamed;
    if (!fit_resident(backend, shared.own(), *source, limits)) {
      streamed = stream_weights(backend, table, std::move(source), limits);
    }
    return streamed ? std::move(streamed) : shared.load();
  };
  return options;
}

}  // namespace

Student::Student(const std::filesystem::path& folder, const ModelOptions& options,
                 const Model* teacher, bool trains_routers)
    : routers_(activations_of(options, teacher), true),
      model_(folder, sharing(folder, options, teacher, trains_routers ? &routers_ : nullptr)) {
  require_routers(folder, model_.config(), trains_routers);
}

double Student::router_scale() const {
  double squares = 0;
  for (const Parameter& router : routers_.all()) {
    for (const double weight : routers_.read(model_.backend(), router.names.front())) {
      squares += weight * weight;
    }
  }
  return std::sqrt(squares / static_cast<double>(routers_.count() * model_.config().hidden));
}

void check_student(const std::filesystem::path& folder, bool trains_routers) {
  const ModelConfig config = read_model_config(folder);
  check_inventory(Checkpoint(folder), tensor_table(config));
  require_routers(folder, config, trains_routers);
}

uint64_t weights_digest(const std::filesystem::path& folder) {
  constexpr int64_t kSampledBytes = 4096;
  const Checkpoint checkpoint(folder);
  uint64_t digest = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const std::string_view sample(reinterpret_cast<const char*>(tensor.data),
                                  std::min(tensor.bytes(), kSampledBytes));
    digest = named_seed(named_seed(digest, name + tensor.description()), sample);
    tensor.release();
  }
  return digest;
}

}  // namespace nybble
