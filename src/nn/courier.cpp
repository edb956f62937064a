#include "nn/courier.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

Shape shape_of_rows(const StackForm& form, int64_t rows) {
  return {rows, form.row_bytes / size_of(DType::i32)};
}

}  // namespace

Lodger Courier::lodge(const StackForm& form, std::shared_ptr<std::byte> memory, int64_t places) {
  const Tensor room(std::move(memory), DType::i32, shape_of_rows(form, places));
  return {&form, link_.lodge(form.encodings, form.shape, room),
          &images_[source_->key(*form.block, *form.spec)]};
}

int64_t Courier::make_images(const Lodger& lodger, int64_t most) {
  const StackForm& form = *lodger.form;
  const int64_t count = std::min(most, form.count());
  if (count <= 0 || !lodger.images->empty()) {
    return 0;
  }
  const Tensor rows = link_.host_arena().persistent(DType::i32, shape_of_rows(form, count));
  for (int64_t index = 0; index < count; ++index) {
    const HostMatrix matrix = source_->read(*form.block, *form.spec, index);
    lodger.images->push_back(link_.make_image(*lodger.weight, matrix, rows.row_range(index, 1)));
  }
  return rows.bytes();
}

Transfer Courier::bring(const Lodger& lodger, std::span<const ExpertCache::Arrival> arrivals) {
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

}  // namespace nybble
