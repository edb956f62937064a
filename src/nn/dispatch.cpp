#include "nn/dispatch.h"

namespace nybble {

Dispatch::Dispatch(Backend& backend, const Shard& shard, const ExpertOrder& order)
    : group_(&shard.experts), by_choice_{order.tokens, order.rows} {
  const int64_t experts = order.offsets.size() - 1;
  const Layout& layout = shard.layout;
  const std::vector<int32_t> offsets = backend.download<int32_t>(group_->all_gather(order.offsets));
  plan_sending(backend, layout,
               std::span(offsets).subspan(group_->rank() * (experts + 1), experts + 1));
  plan_arrivals(backend, offsets, even_part(experts, layout.ep, group_->rank() / layout.etp));
}

/// Choices are sorted by expert, so each rank's are a run of them.
void Dispatch::plan_sending(Backend& backend, const Layout& layout,
                            std::span<const int32_t> offsets) {
  const int64_t choices = layout.etp > 1 ? offsets.back() : 0;
  std::vector<int32_t> sources(choices * layout.etp);
  std::vector<int32_t> copies(choices * layout.etp);
  int32_t row = 0;
  for (int rank = 0; rank < group_->size(); ++rank) {
    const Interval experts = even_part(std::ssize(offsets) - 1, layout.ep, rank / layout.etp);
    const int32_t begin = offsets[experts.begin];
    const int32_t end = offsets[experts.end()];
    sent_.push_back(end - begin);
    for (int32_t choice = begin; layout.etp > 1 && choice < end; ++choice, ++row) {
      sources[row] = choice;
      copies[choice * layout.etp + rank % layout.etp] = row;
    }
  }
  if (layout.etp > 1) {
    by_part_ = {backend.upload(sources), backend.upload(copies).with_cols(layout.etp)};
  }
}

/// Rows arrive by rank and then by expert, and the products take them by expert and then by rank.
void Dispatch::plan_arrivals(Backend& backend, const std::vector<int32_t>& offsets,
                             Interval experts) {
  const int ranks = group_->size();
  const auto offset = [&, stride = std::ssize(offsets) / ranks](int rank, int64_t expert) {
    return offsets[rank * stride + expert];
  };
  std::vector<int32_t> next(ranks);
  int32_t total = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    received_.push_back(offset(rank, experts.end()) - offset(rank, experts.begin));
    next[rank] = total;
    total += static_cast<int32_t>(received_.back());
  }

  std::vector<int32_t> own_offsets{0};
  std::vector<int32_t> arrival_of_row(total);
  std::vector<int32_t> row_of_arrival(total);
  int32_t row = 0;
  for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
    for (int rank = 0; rank < ranks; ++rank) {
      for (const int32_t end = row + offset(rank, expert + 1) - offset(rank, expert); row < end;) {
        arrival_of_row[row] = next[rank];
        row_of_arrival[next[rank]++] = row++;
      }
    }
    own_offsets.push_back(row);
  }
  arrivals_ = {.offsets = backend.upload(own_offsets),
               .tokens = backend.upload(arrival_of_row),
               .rows = backend.upload(row_of_arrival).with_cols(1)};
}

PendingVar Dispatch::send(const Context& ctx, const Var& x) const {
  Var rows = repeat_rows(ctx, x, by_choice_);
  if (by_part_.sources) {
    rows = repeat_rows(ctx, rows, by_part_);
  }
  return start_all_to_all(ctx, *group_, rows, sent_, received_);
}

Tensor Dispatch::send_labels(Backend& backend, const Tensor& labels) const {
  if (!labels) {
    return {};
  }
  return send({&backend}, {labels.with_cols(1)})().value;
}

PendingVar Dispatch::send_back(const Context& ctx, const Var& outputs) const {
  const Var as_arrived = repeat_rows(ctx, outputs, {arrivals_.rows, arrivals_.tokens.with_cols(1)});
  return [ctx, by_part = by_part_,
          parts = start_all_to_all(ctx, *group_, as_arrived, received_, sent_)] {
    return by_part.sources ? sum_repeats(ctx, parts(), by_part) : parts();
  };
}

}  // namespace nybble
