#include "nn/adapter.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "nn/adapter_targets.h"
#include "nn/adapter_windows.h"

namespace nybble {
namespace {

std::string a_name(const LoraEntry& entry) {
  return (entry.shared_a ? for_any_expert(entry.module) : entry.module) + ".lora_A.weight";
}

std::string b_name(const LoraEntry& entry) {
  return (entry.shared_b ? for_any_expert(entry.module) : entry.module) + ".lora_B.weight";
}

LoraValues initial_values(const LoraEntry& entry, uint64_t seed) {
  LoraValues values{.a = std::vector<float>(entry.rank * entry.shape.cols),
                    .b = std::vector<float>(entry.shape.rows * entry.rank)};
  const float bound = 1 / std::sqrt(static_cast<float>(entry.shape.cols));
  Random random(named_seed(seed, entry.shared_a ? a_name(entry) : entry.module));
  for (float& value : values.a) {
    value = bound * (2 * random.uniform() - 1);
  }
  return values;
}

}  // namespace

Adapter::Adapter(const AdapterBase& base, bool trainable)
    : base_(base),
      parameters_(base.activations, trainable, base.offload),
      blocks_(base.table->blocks.size()),
      windows_(base.offload.adapter ? std::make_shared<AdapterWindows>(*base.backend) : nullptr) {}

Adapter Adapter::uninitialized(const AdapterBase& base, const AdapterOptions& options) {
  require(options.rank > 0, "an adapter's rank must be positive, not ", options.rank);
  require(std::isfinite(options.alpha) && options.alpha > 0,
          "an adapter's alpha must be positive, not ", options.alpha);
  Adapter adapter(base, true);
  const auto rank = static_cast<float>(options.rank);
  for (const LinearLayer& layer : chosen_layers(*base.table, options.targets)) {
    const bool shares = options.shared_outer && layer.spec.role == Role::routed_expert;
    const bool down = layer.spec.name.ends_with("down_proj");
    adapter.add(layer.block, layer.spec,
                {.rank = options.rank,
                 .scale = options.alpha / (options.rank_stabilized ? std::sqrt(rank) : rank),
                 .shared_a = shares && !down,
                 .shared_b = shares && down});
  }
  return adapter;
}

Adapter Adapter::create(const AdapterBase& base, const AdapterOptions& options) {
  Adapter adapter = uninitialized(base, options);
  for (const LoraEntry& entry : adapter.entries_) {
    adapter.write(entry, initial_values(entry, options.seed));
  }
  return adapter;
}

Adapter Adapter::load(const AdapterBase& base, const std::filesystem::path& folder, bool trainable,
                      const std::function<void()>& between) {
  const AdapterFile file(folder, base.checkpoint.get());
  const std::string source = "the adapter " + folder.string();
  require(!file.entries().empty(), source, " holds no tensors");
  std::map<std::string, size_t> unplaced;
  for (size_t index = 0; index < file.entries().size(); ++index) {
    unplaced[file.entries()[index].module] = index;
  }

  Adapter adapter(base, trainable);
  for (const auto& [block, layer] : linear_layers(*base.table)) {
    const BlockSpec& spec = base.table->blocks[block];
    auto first = unplaced.end();
    for (int64_t expert = 0; expert < layer.count && first == unplaced.end(); ++expert) {
      first = unplaced.find(spec.full_name(layer, expert));
    }
    if (first == unplaced.end()) {
      continue;
    }
    const LoraEntry& lead = file.entries()[first->second];
    adapter.add(block, layer, lead);
    const LoraValues common = file.read(first->second);
    for (int64_t expert = 0; expert < layer.count; ++expert) {
      const std::string module = spec.full_name(layer, expert);
      const auto place = unplaced.extract(module);
      require(!place.empty(), source, " has ", lead.module, " but not ", module,
              ": it must cover all of a layer's ", layer.count, " experts");
      const LoraEntry& entry = file.entries()[place.mapped()];
      require(entry.shape == layer.shape, source, " is for another model: its ", module, " is ",
              entry.shape, ", and this model's is ", layer.shape);
      require(entry.rank == lead.rank && entry.scale == lead.scale, source, " gives ", module,
              " another rank or alpha than ", lead.module, ": a layer's experts must agree");
      const LoraValues values = file.read(place.mapped());
      require((!lead.shared_a || values.a == common.a) && (!lead.shared_b || values.b == common.b),
              source, " says that ", module, " shares a factor with ", lead.module,
              ", but they differ: remove ", kSharedFactorsKey, " from the file's metadata");
      adapter.write(entry, values);
      if (between) {
        between();
      }
    }
  }
  if (!unplaced.empty()) {
    fail(source, " does not fit this model: ", unplaced.size(), " of its layers have no place, ",
         unplaced.begin()->first, " among them");
  }
  return adapter;
}

void Adapter::save(const std::filesystem::path& folder, const std::string& base_model) const {
  write_adapter(folder, base_model, entries_, [&](size_t index) {
    return LoraValues{.a = parameters_.read(*base_.backend, a_name(entries_[index])),
                      .b = parameters_.read(*base_.backend, b_name(entries_[index]))};
  });
}

void Adapter::fetch(size_t block) const {
  if (windows_) {
    windows_->fetch(block, parameters_.revision());
  }
}

void Adapter::prefetch(size_t block) const {
  if (windows_) {
    windows_->prefetch(block, parameters_.revision());
  }
}

void Adapter::add(size_t block, const TensorSpec& layer, LoraEntry form) {
  std::vector<std::string> a_names;
  std::vector<std::string> b_names;
  form.shape = layer.shape;
  for (int64_t expert = 0; expert < layer.count; ++expert) {
    form.module = base_.table->blocks[block].full_name(layer, expert);
    entries_.push_back(form);
    a_names.push_back(a_name(form));
    b_names.push_back(b_name(form));
  }
  Backend& backend = *base_.backend;
  const auto factor = [&](const char* which, std::vector<std::string> names, Shape shape,
                          bool shared) {
    const int64_t distinct = shared ? 1 : layer.count;
    names.resize(distinct);
    const Tensor stacked = parameters_.add_matrices(backend, std::move(names), shape);
    const Tensor near = windows_ ? windows_->add(block, layer.name + which, stacked) : stacked;
    Matrix matrix{backend.view_weight(near, distinct), stacked};
    if (shared) {
      matrix.weight = backend.select_matrices(matrix.weight, std::vector<int32_t>(layer.count, 0));
    }
    return matrix;
  };
  blocks_[block][layer.name] = {
      .a = factor("a", std::move(a_names), {form.rank, layer.shape.cols}, form.shared_a),
      .b = factor("b", std::move(b_names), {layer.shape.rows, form.rank}, form.shared_b),
      .scale = form.scale};
}

void Adapter::write(const LoraEntry& entry, const LoraValues& values) {
  parameters_.write(*base_.backend, a_name(entry), values.a);
  parameters_.write(*base_.backend, b_name(entry), values.b);
}

}  // namespace nybble
