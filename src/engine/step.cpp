#include "engine/step.h"

#include <algorithm>
#include <bit>
#include <map>

namespace nybble {
namespace {

/// Four sizes to each power of two, which is one of them: an indexer's top_k is not passed early.
int64_t rounded_up(int64_t count, int64_t finest) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count)));
  const int64_t step = std::max(power / 4, finest);
  return ceil_div(count, step) * step;
}

int64_t key_capacity(int64_t keys) {
  constexpr int64_t kFinest = 128;
  return rounded_up(keys, kFinest);
}

/// Padding would wake experts that a small batch leaves alone, so those keep their size.
int64_t padded_sequences(int64_t sequences) {
  constexpr int64_t kLargestExact = 16;
  return sequences <= kLargestExact ? sequences : rounded_up(sequences, 1);
}

std::vector<const Adapter*> distinct_adapters(std::span<const Job* const> jobs) {
  std::map<int64_t, const Adapter*> by_number;
  for (const Job* job : jobs) {
    if (job->adapter) {
      by_number[job->adapter->number] = job->factors();
    }
  }
  std::vector<const Adapter*> adapters;
  adapters.reserve(by_number.size());
  for (const auto& [number, adapter] : by_number) {
    adapters.push_back(adapter);
  }
  return adapters;
}

}  // namespace

Step::Step(std::span<const Work> plan, std::span<const Job* const> jobs, const Options& options)
    : shape_{.adapters = distinct_adapters(jobs)},
      wants_routes_(
          std::ranges::any_of(jobs, [](const Job* job) { return job->request.traced(); })) {
  const auto width = static_cast<int32_t>(options.draft_steps + 1);
  const bool wants_all = wants_routes_ || options.draft_steps > 0;
  int64_t keys = 0;
  for (size_t index = 0; index < plan.size(); ++index) {
    const Work& work = plan[index];
    const Job& job = *jobs[index];
    const auto size = static_cast<int32_t>(work.tokens.size());
    const int64_t end = work.first_position + size;
    const bool decodes = work.samples && size == 1;
    decodes_ = decodes_ && decodes && !wants_routes_;
    shape_.mixed = shape_.mixed || job.factors() != jobs.front()->factors();
    keys = std::max(keys, end + options.lookahead);

    Part part{.id = work.id, .rows = decodes ? width : size};
    part.draws = decodes ? width : static_cast<int32_t>(work.samples);
    part.outputs = wants_all ? part.rows : part.draws;
    if (job.unscored() < job.prompt_size()) {
      const int64_t predictors = std::min<int64_t>(end - (job.unscored() - 1), size);
      part.outputs = std::max(part.outputs, static_cast<int32_t>(predictors));
    }
    const auto owner = std::ranges::find(shape_.adapters, job.factors()) - shape_.adapters.begin();
    add_tokens(work, job, options);
    add_part(part,
             {{}, work.first_position, work.pages, job.adapter ? static_cast<int32_t>(owner) : -1});
  }

  const bool pads = decodes_ && !options.scratch_pages.empty();
  shape_.sequences = pads ? padded_sequences(std::ssize(plan)) : std::ssize(plan);
  shape_.max_keys = decodes_ ? key_capacity(keys) : 0;
  while (std::ssize(parts_) < shape_.sequences) {
    tokens_.resize(tokens_.size() + width);
    add_part({.rows = width, .outputs = width, .draws = width}, {.pages = options.scratch_pages});
  }
  for (size_t index = 0; index < parts_.size(); ++index) {
    segments_[index].tokens =
        std::span(tokens_).subspan(parts_[index].first_row, parts_[index].rows);
  }
}

void Step::add_tokens(const Work& work, const Job& job, const Options& options) {
  const auto feed = [&](int64_t source_row) {
    feeds_.push_back(static_cast<int32_t>(source_row * options.sources + job.source));
    feeds_.push_back(static_cast<int32_t>(tokens_.size() - 1));
  };
  tokens_.insert(tokens_.end(), work.tokens.begin(), work.tokens.end());
  if (work.expects) {
    feed(0);
  }
  if (!work.samples || work.tokens.size() > 1) {
    return;
  }
  for (int64_t draft = 0; draft < options.draft_steps; ++draft) {
    tokens_.push_back(job.drafts[draft]);
    if (job.source >= 0) {
      feed(draft);
    }
  }
}

void Step::add_part(Part part, const Segment& segment) {
  const auto end = static_cast<int32_t>(tokens_.size());
  part.first_row = end - part.rows;
  part.first_output = static_cast<int32_t>(outputs_.size());
  part.first_draw = static_cast<int32_t>(drawn_outputs_.size());
  for (int32_t row = end - part.outputs; row < end; ++row) {
    if (row >= end - part.draws) {
      drawn_outputs_.push_back(static_cast<int32_t>(outputs_.size()));
    }
    outputs_.push_back(row);
  }
  parts_.push_back(part);
  segments_.push_back(segment);
}

std::span<const int32_t> Step::drawn_outputs() const {
  return std::span(drawn_outputs_).first(drawn_outputs_.size() < outputs_.size() ? draws() : 0);
}

Batch Step::pack(Backend& backend, const KvCache& cache, const Tensor& source,
                 const Tensor& memory) const {
  Batch batch = pack_batch(backend, segments_, outputs_, &cache, {shape_.max_keys, memory});
  if (!feeds_.empty()) {
    backend.copy_entries(source, backend.upload(feeds_).with_cols(2), batch.tokens);
  }
  return batch;
}

Adapters Step::adapters(const Batch& batch) const {
  if (shape_.mixed) {
    return {shape_.adapters, batch.owners};
  }
  return {shape_.adapters.empty() ? nullptr : shape_.adapters.front()};
}

}  // namespace nybble
