#include "nn/cached_experts.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <numeric>
#include <tuple>

#include "nn/parcel.h"

namespace nybble {
namespace {

int32_t most_experts(const WeightSizes& sizes) {
  return static_cast<int32_t>(
      std::ranges::max(sizes.blocks, {}, &WeightSizes::Block::experts).experts);
}

std::vector<int32_t> numbers_of(const std::vector<Demand>& demands) {
  std::vector<int32_t> experts(demands.size());
  std::ranges::transform(demands, experts.begin(), &Demand::expert);
  return experts;
}

}  // namespace

/// The rows of some experts, as a routing of their own.
struct CachedExperts::Part {
  /// `parcel` fills in the tensors. Only a part whose experts rise can be run on the device.
  Part(const Demands& demands, const std::vector<int32_t>& starts, Parcel& parcel) {
    std::vector<int32_t> own_starts(starts.size());
    std::vector<int32_t> own_rows;
    for (const auto [expert, count] : demands) {
      own_starts[expert + 1] = count;
      for (int32_t row = 0; row < count; ++row) {
        own_rows.push_back(starts[expert] + row);
      }
    }
    std::partial_sum(own_starts.begin(), own_starts.end(), own_starts.begin());
    if (!demands.empty()) {
      parcel.add(offsets, own_starts);
      parcel.add(rows, own_rows);
    }
  }

  Tensor tokens(Backend& backend, const ExpertOrder& whole) const {
    const Tensor picked = backend.empty(DType::i32, {rows.size(), 1});
    backend.gather_rows(whole.tokens.with_cols(1), rows, picked);
    return picked.with_cols(rows.size());
  }

  void run(Backend& backend, const ExpertWork& work, const Tensor& y) const {
    if (rows) {
      backend.scatter_rows(work.mlp({offsets, tokens(backend, work.order)}), rows, y);
    }
  }

  Tensor offsets;
  Tensor rows;  ///< among those of the whole routing; absent if there are none
};

CachedExperts::CachedExperts(Backend& backend, Courier& courier, const WeightSurvey& survey,
                             int64_t places, std::optional<int> cpu_threads)
    : backend_(backend),
      courier_(courier),
      places_(places),
      stacks_(survey.stacks.size()),
      cache_(stacks_.size(), most_experts(survey.sizes), static_cast<int32_t>(places)) {
  for (const int64_t row_bytes : survey.expert_rows) {
    rooms_.push_back(backend.arena().persistent_bytes(places * row_bytes));
  }
  if (cpu_threads) {
    cpu_.emplace(courier.source(), *cpu_threads);
  }
}

void CachedExperts::add(size_t layer, const StackForm& form, Block& block) {
  require(!cpu_ || std::ranges::count(form.encodings, Encoding::nvfp4) == form.count(),
          "--cpu-experts needs experts in NVFP4, and ", form.block->prefix, form.spec->name,
          " is not: quantize the model");
  const size_t stack = stacks_[layer].size();
  stacks_[layer].push_back(courier_.lodge(form, rooms_[stack], places_));
  block.matrices[form.spec->name] = {
      .weight = stacks_[layer].back().weight,
      .supply = [this, layer, stack](const Tensor& offsets) { supply(layer, stack, offsets); }};
  block.run_experts = [this, layer](const ExpertWork& work) { return run(layer, work); };
}

void CachedExperts::prefetch(size_t layer, size_t busy) {
  if (!stacks_[layer].empty()) {
    send(layer, cache_.fill(layer, busy));
  }
}

auto CachedExperts::sort_out(size_t layer, const std::vector<int32_t>& starts)
    -> std::pair<Demands, Demands> {
  Demands held;
  Demands missing;
  for (int32_t expert = 0; expert + 1 < std::ssize(starts); ++expert) {
    const int32_t rows = starts[expert + 1] - starts[expert];
    cache_.count_use(layer, expert, rows > 0);
    if (rows > 0) {
      (cache_.holds(layer, expert) ? held : missing).push_back({expert, rows});
    }
  }
  return {held, missing};
}

void CachedExperts::send_for(size_t layer, const Demands& held, const Demands& missing) {
  send(layer, cache_.admit(layer, numbers_of(missing), numbers_of(held)));
}

void CachedExperts::send(size_t layer, const std::vector<ExpertCache::Arrival>& arrivals) {
  if (arrivals.empty()) {
    return;
  }
  finish(delivery_.transfers);
  delivery_ = {layer};
  for (const Lodger& stack : stacks_[layer]) {
    delivery_.transfers.push_back(courier_.bring(stack, arrivals));
  }
}

void CachedExperts::finish(std::span<Transfer> transfers) {
  try {
    std::ranges::for_each(transfers, &Transfer::wait);
  } catch (...) {  // a file could not be read, so nothing counts as present
    delivery_ = {};
    cache_.clear();
    throw;
  }
}

/// A routing's first product sends for all that it lacks, and each waits only for its own stack.
void CachedExperts::supply(size_t layer, size_t stack, const Tensor& offsets) {
  if (offsets.data() == present_offsets_.data()) {
    return;
  }
  if (!cache_.holds_all(layer) && offsets.data() != coming_offsets_.data()) {
    const auto [held, missing] = sort_out(layer, backend_.download<int32_t>(offsets));
    send_for(layer, held, missing);
    coming_offsets_ = offsets;
  }
  if (delivery_.block == layer && stack < delivery_.transfers.size()) {
    finish({&delivery_.transfers[stack], 1});
  }
}

/// The experts that are here run while the others arrive, and while the CPU does its share.
Tensor CachedExperts::run(size_t layer, const ExpertWork& work) {
  if (cache_.holds_all(layer) || !work.order.tokens) {
    return work.mlp(work.order);
  }
  if (delivery_.block == layer) {
    finish(delivery_.transfers);
  }
  const std::vector<int32_t> starts = backend_.download<int32_t>(work.order.offsets);
  auto [held, missing] = sort_out(layer, starts);
  const bool shares = cpu_ && work.plain && !missing.empty();
  Demands aside;
  if (shares) {  // the CPU takes those with the fewest rows, and the least worth keeping
    std::ranges::sort(missing, {}, [&](const Demand& demand) {
      return std::tuple(demand.rows, cache_.usage(layer, demand.expert), demand.expert);
    });
    const auto end = missing.begin() + static_cast<int64_t>(balance_.for_cpu(missing));
    aside.assign(missing.begin(), end);
    missing.erase(missing.begin(), end);
    std::ranges::sort(missing, {}, &Demand::expert);
  }
  // Running in parts takes several more kernels, which a few experts' time does not pay for.
  if (!shares && (missing.empty() || 3 * held.size() < missing.size())) {
    send_for(layer, held, missing);
    coming_offsets_ = work.order.offsets;
    return work.mlp(work.order);
  }

  Parcel parcel;
  Part here(held, starts, parcel);
  Part coming(missing, starts, parcel);
  Part away(aside, starts, parcel);
  parcel.send(backend_);  // before the link is busy
  const auto start = std::chrono::steady_clock::now();
  send_for(layer, held, missing);
  present_offsets_ = here.offsets;
  coming_offsets_ = coming.offsets;

  std::future<CpuExperts::Result> computing;
  const Tensor inputs = backend_.empty(work.x.dtype(), {away.rows.size(), work.x.cols()});
  if (away.rows) {
    backend_.gather_rows(work.x, away.tokens(backend_, work.order), inputs);
    const Tensor copy = cpu_->backend().empty_like(inputs);
    backend_.read(inputs, copy.data());
    computing = cpu_->start(stacks_[layer], aside, copy);
  }
  Tensor y = backend_.empty(work.x.dtype(), {work.order.tokens.size(), work.x.cols()});
  here.run(backend_, work, y);
  coming.run(backend_, work, y);
  if (shares && coming.rows) {
    backend_.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    balance_.note_link(missing.size(), taken.count());
  }
  if (away.rows) {
    const CpuExperts::Result result = computing.get();
    balance_.note_cpu(aside, result.seconds);
    backend_.write(result.rows.data(), inputs);
    backend_.scatter_rows(inputs, away.rows, y);
    for (const Lodger& stack : stacks_[layer]) {
      courier_.traffic().left_to_cpu += std::ssize(aside) * stack.form->row_bytes;
    }
  }
  return y;
}

}  // namespace nybble
