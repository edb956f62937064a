#include "nn/adapter.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "comm/joint_work.h"
#include "core/random.h"
#include "nn/adapter_targets.h"
#include "nn/adapter_windows.h"
#include "nn/placement_proof.h"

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

enum class Factor : uint8_t { a, b };

/// A is cut as the weight's columns are, and B as its rows.
std::shared_ptr<const Placement> place_factor(const TensorSpec& layer, Factor factor, Shape shape,
                                              bool shared) {
  if (!layer.placement) {
    return nullptr;
  }
  std::vector<Piece> pieces = layer.placement->pieces();
  for (Piece& piece : pieces) {
    piece = {.matrices = shared ? Interval{0, 1} : piece.matrices,
             .rows = factor == Factor::b ? piece.rows : Interval{0, shape.rows},
             .cols = factor == Factor::a ? piece.cols : Interval{0, shape.cols}};
  }
  return std::make_shared<Placement>(layer.placement->ranks(), shared ? 1 : layer.count, shape,
                                     std::move(pieces));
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
    if (adapter.holds(entry)) {
      adapter.write(entry, initial_values(entry, options.seed));
    }
  }
  return adapter;
}

Adapter Adapter::load(const AdapterBase& base, const std::filesystem::path& folder, bool trainable,
                      const std::function<void()>& between) {
  const std::string what = "the adapter " + folder.string();
  Adapter adapter(base, trainable);
  std::optional<AdapterFile> file;
  std::vector<size_t> sources;
  JointWork work(base.ranks);
  work.attempt(
      [&] { sources = adapter.add_entries(file.emplace(folder, base.checkpoint.get()), what); });
  work.finish();
  adapter.fill(*file, sources, what, between);
  return adapter;
}

std::vector<size_t> Adapter::add_entries(const AdapterFile& file, const std::string& what) {
  std::vector<size_t> sources;
  for (const auto& [layer, entries] : saved_layers(*base_.table, file, what)) {
    add(layer.block, layer.spec, file.entries()[entries.front()]);
    sources.insert(sources.end(), entries.begin(), entries.end());
  }
  return sources;
}

/// For the proof, the ranks also take the entries in turn, whichever they hold.
void Adapter::fill(const AdapterFile& file, const std::vector<size_t>& sources,
                   const std::string& what, const std::function<void()>& between) {
  const Communicator& ranks = base_.ranks;
  PlacementProof proof(parameters_);
  JointWork work(ranks);
  size_t lead = 0;
  LoraValues common;
  const auto take = [&](size_t index) {
    const LoraEntry& entry = entries_[index];
    if (for_any_expert(entry.module) != for_any_expert(entries_[lead].module)) {
      lead = index;
    }
    if (index == lead && (entry.shared_a || entry.shared_b)) {
      common = file.read(sources[index]);
    }
    if (holds(entry)) {
      const LoraValues values = file.read(sources[index]);
      require(
          (!entry.shared_a || values.a == common.a) && (!entry.shared_b || values.b == common.b),
          what, " says that ", entry.module, " shares a factor with ", entries_[lead].module,
          ", but they differ: remove ", kSharedFactorsKey, " from the file's metadata");
      write(entry, values);
    }
    if (ranks.size() > 1 && std::cmp_equal(index % ranks.size(), ranks.rank())) {
      const LoraValues values = file.read(sources[index]);
      if (!entry.shared_a || index == lead) {
        proof.expect(a_name(entry), values.a);
      }
      if (!entry.shared_b || index == lead) {
        proof.expect(b_name(entry), values.b);
      }
    }
  };
  for (size_t index = 0; index < entries_.size(); ++index) {
    work.attempt([&] { take(index); });
    if (between) {
      between();
    }
  }
  work.finish();
  if (ranks.size() > 1) {
    proof.check(*base_.backend, what);
  }
}

void Adapter::save(const std::filesystem::path& folder, const std::string& base_model) const {
  const auto gather = [&](size_t factor) {
    const LoraEntry& entry = entries_[factor / 2];
    return parameters_.read(*base_.backend, factor % 2 == 0 ? a_name(entry) : b_name(entry));
  };
  write_gathered(base_.ranks, 2 * entries_.size(), gather, [&](const ValuesAt& factor) {
    write_adapter(folder, base_model, entries_, [&](size_t index) {
      return LoraValues{.a = factor(2 * index), .b = factor(2 * index + 1)};
    });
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
  const auto factor = [&](Factor which, std::vector<std::string> names, Shape shape, bool shared) {
    const int64_t held = layer.held_count();
    names.resize(shared ? 1 : layer.count);
    const Tensor stacked = parameters_.add_matrices(backend, std::move(names), shape,
                                                    place_factor(layer, which, shape, shared));
    const std::string window = layer.name + (which == Factor::a ? "a" : "b");
    const Tensor near = windows_ ? windows_->add(block, window, stacked) : stacked;
    Matrix matrix{backend.view_weight(near, shared ? 1 : held), stacked};
    if (shared) {
      matrix.weight = backend.select_matrices(matrix.weight, std::vector<int32_t>(held, 0));
    }
    return matrix;
  };
  blocks_[block][layer.name] = {
      .a = factor(Factor::a, std::move(a_names), {form.rank, layer.shape.cols}, form.shared_a),
      .b = factor(Factor::b, std::move(b_names), {layer.shape.rows, form.rank}, form.shared_b),
      .scale = form.scale};
}

bool Adapter::holds(const LoraEntry& entry) const {
  return parameters_.holds(a_name(entry)) && parameters_.holds(b_name(entry));
}

void Adapter::write(const LoraEntry& entry, const LoraValues& values) {
  parameters_.write(*base_.backend, a_name(entry), values.a);
  parameters_.write(*base_.backend, b_name(entry), values.b);
}

}  // namespace nybble
