#include "nn/streamed_weights.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/host_memory.h"
#include "nn/expert_cache.h"
#include "nn/weight_survey.h"

namespace nybble {
namespace {

using Arrivals = std::vector<ExpertCache::Arrival>;
using Images = std::vector<Link::Image>;

Shape room_shape(int64_t rows, int64_t row_bytes) {
  return {rows, row_bytes / size_of(DType::i32)};
}

/// A weight that comes and goes.
struct Lodger {
  const StackForm* form = nullptr;
  std::shared_ptr<Weight> weight;
  const Images* images = nullptr;  ///< of its first matrices; the others come from the source
};

/// The transfers that bring some of one block's weights, one for each.
struct Delivery {
  size_t block = 0;
  std::vector<Transfer> transfers;
};

class StreamedWeights final : public WeightStore {
 public:
  StreamedWeights(Backend& backend, const TensorTable& table, std::unique_ptr<WeightSource> source,
                  WeightSurvey survey, int64_t limit, int64_t host_limit)
      : backend_(backend),
        link_(backend.link()),
        source_(std::move(source)),
        survey_(std::move(survey)),
        layout_(plan_weights(survey_.sizes, limit)),
        current_(table.blocks.size() - 1) {
    allocate();
    for (size_t index = 0; index < table.blocks.size(); ++index) {
      add_block(index, table.blocks[index]);
    }
    fill_host(host_limit);
  }

  std::shared_ptr<const Block> block(size_t index) const override {
    const Entry& entry = entries_.at(index);
    const bool forwards = index == (current_ + 1) % entries_.size();
    current_ = index;
    send_for_dense(index);
    if (dense_delivery_.block == index) {
      finish(dense_delivery_.transfers);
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
    if (!entries_.at(index).experts.empty()) {
      send_for_experts(index, cache_->fill(index, current_));
    }
  }

  WeightTraffic traffic() const { return traffic_; }

 private:
  struct Buffer {
    std::shared_ptr<std::byte> memory;
    std::optional<size_t> block;
  };

  struct Entry {
    std::shared_ptr<Block> block;
    Buffer* buffer = nullptr;  ///< null if its dense matrices stay
    std::vector<Lodger> dense;
    std::vector<Lodger> experts;
  };

  // Opening.

  void allocate() {
    const Arena& arena = backend_.arena();
    for (int64_t index = 0; index < layout_.buffers; ++index) {
      buffers_.push_back({arena.persistent_bytes(layout_.buffer_bytes)});
    }
    if (layout_.cached_experts == 0) {
      return;
    }
    for (const int64_t row_bytes : survey_.expert_rows) {
      expert_rooms_.push_back(
          arena.persistent(DType::i32, room_shape(layout_.cached_experts, row_bytes)));
    }
    const auto& blocks = survey_.sizes.blocks;
    cache_.emplace(blocks.size(),
                   std::ranges::max(blocks, {}, &WeightSizes::Block::experts).experts,
                   layout_.cached_experts);
  }

  void add_block(size_t index, const BlockSpec& spec) {
    BlockSpec staying{spec.prefix};
    std::ranges::copy_if(spec.tensors, std::back_inserter(staying.tensors),
                         [&](const TensorSpec& tensor) { return source_->stays(tensor); });
    Entry entry;
    if (!layout_.resident[index]) {
      const auto earlier = std::count(
          layout_.resident.begin(), layout_.resident.begin() + static_cast<int64_t>(index), false);
      entry.buffer = &buffers_.at(earlier % buffers_.size());
    }
    Block block;
    int64_t offset = 0;
    for (const StackForm& form : survey_.stacks[index]) {
      if (form.cached && cache_) {
        const size_t stack = entry.experts.size();
        entry.experts.push_back(lodge(form, expert_rooms_[stack]));
        block.matrices[form.spec->name] = {.weight = entry.experts.back().weight,
                                           .supply = [this, index, stack](const Tensor& offsets) {
                                             supply(index, stack, offsets);
                                           }};
      } else if (entry.buffer != nullptr) {
        const std::shared_ptr<std::byte>& memory = entry.buffer->memory;
        const Tensor room({memory, memory.get() + offset}, DType::i32,
                          room_shape(form.count(), form.row_bytes));
        offset += form.bytes();
        entry.dense.push_back(lodge(form, room));
        block.matrices[form.spec->name] = {entry.dense.back().weight};
      } else {
        staying.tensors.push_back(*form.spec);
      }
    }
    entry.block = std::make_shared<Block>(source_->load(staying));
    entry.block->matrices.merge(block.matrices);
    entries_.push_back(std::move(entry));
  }

  Lodger lodge(const StackForm& form, const Tensor& room) {
    return {&form, link_.lodge(form.encodings, form.shape, room),
            &images_[source_->key(*form.block, *form.spec)]};
  }

  /// Dense matrices come first. Then each layer gets an equal share, so that reading the rest from
  /// the files is spread over a pass.
  void fill_host(int64_t left) {
    int64_t mixtures = 0;
    for (const Entry& entry : entries_) {
      for (const Lodger& lodger : entry.dense) {
        left -= make_images(lodger, left / std::max<int64_t>(lodger.form->row_bytes, 1));
      }
      mixtures += entry.experts.empty() ? 0 : 1;
    }
    for (const Entry& entry : entries_) {
      for (const Lodger& lodger : entry.experts) {
        make_images(lodger, left / mixtures / survey_.sizes.expert_bytes);
      }
    }
    backend_.synchronize();
    backend_.arena().trim();
  }

  /// For up to `most` of its matrices. Returns the bytes that it adds.
  int64_t make_images(const Lodger& lodger, int64_t most) {
    const StackForm& form = *lodger.form;
    Images& images = images_[source_->key(*form.block, *form.spec)];
    const int64_t count = std::min(most, form.count());
    if (count <= 0 || !images.empty()) {
      return 0;
    }
    const Tensor rows =
        link_.host_arena().persistent(DType::i32, room_shape(count, form.row_bytes));
    for (int64_t index = 0; index < count; ++index) {
      const HostMatrix matrix = source_->read(*form.block, *form.spec, index);
      images.push_back(link_.make_image(*lodger.weight, matrix, rows.row_range(index, 1)));
    }
    return rows.bytes();
  }

  // Fetching. A transfer waits for all earlier kernels, so it may take any place that the current
  // block does not use.

  Transfer bring(const Lodger& lodger, const Arrivals& arrivals) const {
    const StackForm& form = *lodger.form;
    std::vector<Link::Move> moves;
    for (const auto [matrix, place] : arrivals) {
      Link::Move& move = moves.emplace_back(Link::Move{matrix, place});
      if (matrix < std::ssize(*lodger.images)) {
        move.image = (*lodger.images)[matrix];
        traffic_.from_host += form.row_bytes;
      } else {
        move.read = [this, &form, index = matrix] {
          return source_->read(*form.block, *form.spec, index);
        };
        traffic_.from_files += form.row_bytes;
      }
    }
    return link_.bring(*lodger.weight, std::move(moves));
  }

  /// If a file cannot be read, nothing that was sent for counts as present.
  void finish(std::span<Transfer> transfers) const {
    try {
      std::ranges::for_each(transfers, &Transfer::wait);
    } catch (...) {
      for (Buffer& buffer : buffers_) {
        buffer.block.reset();
      }
      if (cache_) {
        cache_->clear();
      }
      throw;
    }
  }

  void send_for_dense(size_t index) const {
    const Entry& entry = entries_[index];
    if (entry.buffer == nullptr || entry.buffer->block == index) {
      return;
    }
    finish(dense_delivery_.transfers);
    dense_delivery_ = {index};
    for (const Lodger& lodger : entry.dense) {
      Arrivals all;
      for (int32_t matrix = 0; matrix < lodger.form->count(); ++matrix) {
        all.push_back({matrix, matrix});
      }
      dense_delivery_.transfers.push_back(bring(lodger, all));
    }
    entry.buffer->block = index;
  }

  void prefetch_dense(size_t index) const {
    if (entries_.at(index).buffer != entries_[current_].buffer) {
      send_for_dense(index);
    }
  }

  void send_for_experts(size_t index, const Arrivals& arrivals) const {
    if (arrivals.empty()) {
      return;
    }
    finish(expert_delivery_.transfers);
    expert_delivery_ = {index};
    for (const Lodger& lodger : entries_[index].experts) {
      expert_delivery_.transfers.push_back(bring(lodger, arrivals));
    }
  }

  /// A routing's first product sends for all that it lacks, and each waits only for its own stack.
  void supply(size_t index, size_t stack, const Tensor& offsets) const {
    if (!cache_->holds_all(index) && offsets.data() != supplied_offsets_.data()) {
      const std::vector<int32_t> starts = backend_.download<int32_t>(offsets);
      std::vector<int32_t> used;
      for (int32_t expert = 0; expert + 1 < std::ssize(starts); ++expert) {
        if (starts[expert + 1] > starts[expert]) {
          used.push_back(expert);
        }
      }
      send_for_experts(index, cache_->use(index, used));
      supplied_offsets_ = offsets;
    }
    if (expert_delivery_.block == index && stack < expert_delivery_.transfers.size()) {
      finish({&expert_delivery_.transfers[stack], 1});
    }
  }

  Backend& backend_;
  Link& link_;
  std::unique_ptr<WeightSource> source_;
  WeightSurvey survey_;
  WeightLayout layout_;
  std::vector<Tensor> expert_rooms_;  ///< one for each of an expert's matrices
  std::map<std::string, Images> images_;
  std::vector<Entry> entries_;

  mutable std::vector<Buffer> buffers_;
  mutable std::optional<ExpertCache> cache_;
  mutable size_t current_;
  mutable Tensor supplied_offsets_;  ///< held, so that no other routing has its address
  mutable WeightTraffic traffic_;
  mutable Delivery dense_delivery_;  ///< these end first, since they use all of the above
  mutable Delivery expert_delivery_;
};

}  // namespace

std::unique_ptr<WeightStore> stream_weights(Backend& backend, const TensorTable& table,
                                            std::unique_ptr<WeightSource> source,
                                            const WeightLimits& limits) {
  WeightSurvey survey(backend.link(), table, *source);
  const int64_t limit =
      limits.device ? *limits.device : default_weight_memory(survey.sizes, backend.free_bytes());
  if (limit >= survey.sizes.total()) {
    return nullptr;
  }
  const int64_t spare = backend.link().shares_memory() ? 0 : available_host_bytes() / 4 * 3;
  return std::make_unique<StreamedWeights>(backend, table, std::move(source), std::move(survey),
                                           limit, limits.host.value_or(spare));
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
