#include "nn/cpu_experts.h"

#include <algorithm>
#include <chrono>

#include "backend/cpu/cpu.h"

namespace nybble {
namespace {

/// In experts of one row. Reading the weights is most of a small product's time.
double work_of(const Demand& demand) {
  return 1 + (demand.rows - 1) / 8.0;
}

void blend(double& average, double sample) {
  average = average == 0 ? sample : average + (sample - average) / 8;
}

}  // namespace

size_t MissBalance::for_cpu(std::span<const Demand> missing) {
  if (cpu_seconds_ == 0 || link_seconds_ == 0) {
    return missing.size() / 2;
  }
  size_t best = 0;
  double soonest = static_cast<double>(missing.size()) * link_seconds_;
  double work = 0;
  for (size_t count = 1; count <= missing.size(); ++count) {
    work += work_of(missing[count - 1]);
    const double end =
        std::max(work * cpu_seconds_, static_cast<double>(missing.size() - count) * link_seconds_);
    if (end < soonest) {
      best = count;
      soonest = end;
    }
  }
  // A side that was slow once, as when its pages were still on the disk, gets another try in time.
  constexpr double kForgiving = 0.999;
  cpu_seconds_ *= best == 0 ? kForgiving : 1;
  link_seconds_ *= best == missing.size() ? kForgiving : 1;
  return best;
}

void MissBalance::note_cpu(std::span<const Demand> done, double seconds) {
  double work = 0;
  for (const Demand& demand : done) {
    work += work_of(demand);
  }
  blend(cpu_seconds_, seconds / work);
}

void MissBalance::note_link(size_t experts, double seconds) {
  blend(link_seconds_, seconds / static_cast<double>(experts));
}

CpuExperts::CpuExperts(const WeightSource& source, int threads)
    : source_(source), backend_(make_cpu_backend({threads})) {}

const Weight& CpuExperts::weight(const Lodger& stack, int32_t expert) {
  std::shared_ptr<const Weight>& weight = weights_[{stack.form, expert}];
  if (!weight) {
    const HostMatrix matrix = source_.read(*stack.form->block, *stack.form->spec, expert);
    weight = backend_->load_weight({&matrix, 1});
  }
  return *weight;
}

std::future<CpuExperts::Result> CpuExperts::start(std::span<const Lodger> stacks,
                                                  std::span<const Demand> experts, Tensor x) {
  return std::async(std::launch::async, [this, stacks, experts, x = std::move(x)] {
    const auto start = std::chrono::steady_clock::now();
    Tensor y = backend_->empty_like(x);
    int64_t first = 0;
    for (const auto [expert, count] : experts) {
      const Tensor rows = x.row_range(first, count);
      const Tensor hidden = backend_->empty(x.dtype(), {count, stacks[0].form->shape.rows});
      const Sum gate{.terms = {{rows, &weight(stacks[0], expert)}}};
      const Sum up{.terms = {{rows, &weight(stacks[1], expert)}}};
      backend_->project({.sums = {gate, up}, .gated = hidden});
      backend_->matmul(hidden, weight(stacks[2], expert), {}, y.row_range(first, count));
      first += count;
    }
    return Result{std::move(y),
                  std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()};
  });
}

}  // namespace nybble
