#include "nn/streamed_weights.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "core/host_memory.h"
#include "core/thread_pool.h"
#include "nn/cached_experts.h"

namespace nybble {
namespace {

/// Dense matrices that do not stay take turns in buffers, each block always in the same one.
class StreamedWeights final : public WeightStore {
 public:
  /// Both of the limits are present.
  StreamedWeights(Backend& backend, const TensorTable& table, std::unique_ptr<WeightSource> source,
                  WeightSurvey survey, const WeightLimits& limits)
      : survey_(std::move(survey)),
        layout_(plan_weights(survey_.sizes, limits.device.value())),
        courier_(backend, std::move(source)),
        current_(table.blocks.size() - 1) {
    for (int64_t index = 0; index < layout_.buffers; ++index) {
      buffers_.push_back({backend.arena().persistent_bytes(layout_.buffer_bytes)});
    }
    if (layout_.cached_experts > 0) {
      experts_.emplace(backend, courier_, survey_, layout_.cached_experts, limits.cpu_threads);
    }
    require(experts_ || !limits.cpu_threads,
            "--cpu-experts needs routed experts, and a --weight-memory with room for one layer "
            "beside the embedding and the head");
    for (size_t index = 0; index < table.blocks.size(); ++index) {
      add_block(index, table.blocks[index]);
    }
    fill_host(limits.host.value());
    backend.synchronize();
    backend.arena().trim();
  }

  std::shared_ptr<const Block> block(size_t index) const override {
    const Entry& entry = entries_.at(index);
    const bool forwards = index == (current_ + 1) % entries_.size();
    current_ = index;
    send_for(index);
    if (delivery_.block == index) {
      finish();
    }
    if (forwards && index + 1 < entries_.size()) {
      prefetch_dense(index + 1);
    }
    return entry.block;
  }

  int64_t bytes() const override { return layout_.bytes; }
  bool streams() const override { return true; }

  void prefetch(size_t index) const override {
    prefetch_dense(index);
    if (experts_) {
      experts_->prefetch(index, current_);
    }
  }

  WeightTraffic traffic() const { return courier_.traffic(); }

 private:
  struct Buffer {
    std::shared_ptr<std::byte> memory;
    std::optional<size_t> block;
  };

  struct Entry {
    std::shared_ptr<Block> block = std::make_shared<Block>();
    Buffer* buffer = nullptr;  ///< null if its dense matrices stay
    std::vector<Lodger> dense;
  };

  void add_block(size_t index, const BlockSpec& spec) {
    BlockSpec staying{spec.prefix};
    std::ranges::copy_if(spec.tensors, std::back_inserter(staying.tensors),
                         [&](const TensorSpec& tensor) { return courier_.source().stays(tensor); });
    const auto turn = std::ranges::count_if(entries_, &Entry::buffer);
    Entry& entry = entries_.emplace_back();
    if (!layout_.resident[index]) {
      entry.buffer = &buffers_.at(turn % buffers_.size());
    }
    int64_t offset = 0;
    for (const StackForm& form : survey_.stacks[index]) {
      if (form.cached && experts_) {
        experts_->add(index, form, *entry.block);
      } else if (entry.buffer != nullptr) {
        const std::shared_ptr<std::byte>& memory = entry.buffer->memory;
        entry.dense.push_back(courier_.lodge(form, {memory, memory.get() + offset}, form.count()));
        entry.block->matrices[form.spec->name] = {entry.dense.back().weight};
        offset += form.bytes();
      } else {
        staying.tensors.push_back(*form.spec);
      }
    }
    Block loaded = courier_.source().load(staying);
    entry.block->matrices.merge(loaded.matrices);
    entry.block->vectors.merge(loaded.vectors);
  }

  /// Dense matrices come first. Then each layer gets an equal share, so that reading the rest from
  /// the files is spread over a pass.
  void fill_host(int64_t left) {
    for (const Entry& entry : entries_) {
      for (const Lodger& lodger : entry.dense) {
        left -= courier_.make_images(lodger, left / std::max<int64_t>(lodger.form->row_bytes, 1));
      }
    }
    const WeightSizes& sizes = survey_.sizes;
    const auto mixtures = std::ranges::count_if(sizes.blocks, &WeightSizes::Block::experts);
    for (size_t layer = 0; experts_ && layer < entries_.size(); ++layer) {
      for (const Lodger& stack : experts_->stacks(layer)) {
        courier_.make_images(stack, left / mixtures / sizes.expert_bytes);
      }
    }
  }

  void send_for(size_t index) const {
    const Entry& entry = entries_[index];
    if (entry.buffer == nullptr || entry.buffer->block == index) {
      return;
    }
    finish();
    delivery_ = {index};
    for (const Lodger& lodger : entry.dense) {
      std::vector<ExpertCache::Arrival> all(lodger.form->count());
      std::ranges::generate(all, [matrix = -1]() mutable {
        ++matrix;
        return ExpertCache::Arrival{matrix, matrix};
      });
      delivery_.transfers.push_back(courier_.bring(lodger, all));
    }
    entry.buffer->block = index;
  }

  void prefetch_dense(size_t index) const {
    if (entries_.at(index).buffer != entries_[current_].buffer) {
      send_for(index);
    }
  }

  void finish() const {
    try {
      std::ranges::for_each(delivery_.transfers, &Transfer::wait);
    } catch (...) {  // a file could not be read
      entries_[delivery_.block].buffer->block.reset();
      delivery_ = {};
      throw;
    }
  }

  WeightSurvey survey_;
  WeightLayout layout_;
  std::vector<Entry> entries_;
  mutable Courier courier_;
  mutable std::vector<Buffer> buffers_;
  mutable size_t current_;
  mutable std::optional<CachedExperts>
      experts_;  ///< these two end first: their transfers use the rest
  mutable Delivery delivery_;
};

int64_t device_limit(Backend& backend, const WeightSizes& sizes, const WeightLimits& limits) {
  if (limits.device) {
    return *limits.device;
  }
  const int sharers = backend.link().shares_memory() ? limits.neighbours : 1;
  return default_weight_memory(sizes, backend.free_bytes() / sharers);
}

}  // namespace

bool fit_resident(Backend& backend, const TensorTable& table, const WeightSource& source,
                  const WeightLimits& limits) {
  const WeightSizes sizes = WeightSurvey(backend.link(), table, source).sizes;
  return device_limit(backend, sizes, limits) >= sizes.total();
}

std::unique_ptr<WeightStore> stream_weights(Backend& backend, const TensorTable& table,
                                            std::unique_ptr<WeightSource> source,
                                            const WeightLimits& limits) {
  WeightSurvey survey(backend.link(), table, *source);
  WeightLimits chosen = limits;
  chosen.device = device_limit(backend, survey.sizes, limits);
  if (*chosen.device >= survey.sizes.total()) {
    return nullptr;
  }
  if (!chosen.host) {
    // The CPU's experts need the files' own pages, which then have first call on the memory.
    const int64_t spare =
        available_host_bytes() / 4 * 3 - (limits.cpu_threads ? survey.sizes.total() : 0);
    chosen.host = backend.link().shares_memory() ? 0 : spare / limits.neighbours;
  }
  if (chosen.cpu_threads == 0) {  // One core is left to the thread that polls the device.
    chosen.cpu_threads = std::max(count_cores() / limits.neighbours - 1, 1);
  }
  return std::make_unique<StreamedWeights>(backend, table, std::move(source), std::move(survey),
                                           chosen);
}

std::unique_ptr<WeightStore> load_within(Backend& backend, const Checkpoint& checkpoint,
                                         const TensorTable& table, const WeightLimits& limits) {
  std::unique_ptr<WeightStore> streamed = stream_weights(
      backend, table, std::make_unique<CheckpointSource>(backend, checkpoint), limits);
  return streamed ? std::move(streamed) : load_resident(backend, checkpoint, table, nullptr);
}

WeightTraffic traffic_of(const WeightStore& weights) {
  const auto* streamed = dynamic_cast<const StreamedWeights*>(&weights);
  return streamed != nullptr ? streamed->traffic() : WeightTraffic();
}

}  // namespace nybble
