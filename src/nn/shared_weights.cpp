#include "nn/shared_weights.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "nn/resident_weights.h"
#include "nn/weight_source.h"

namespace nybble {
namespace {

bool same_bytes(const StoredTensor* ours, const StoredTensor* theirs) {
  if (ours->dtype != theirs->dtype || ours->shape != theirs->shape) {
    return false;
  }
  const bool same = std::memcmp(ours->data, theirs->data, ours->bytes()) == 0;
  ours->release();
  theirs->release();
  return same;
}

bool same_matrix(const StoredMatrix& ours, const StoredMatrix& theirs) {
  return ours.packing == theirs.packing &&
         std::ranges::equal(ours.tensors(), theirs.tensors(), same_bytes);
}

/// One of the donor's blocks.
class Lender {
 public:
  Lender(const Donor& donor, size_t index)
      : checkpoint_(*donor.checkpoint),
        spec_(donor.table->blocks[index]),
        block_(donor.weights->block(index)) {}

  struct Loan {
    Matrix matrix;
    int64_t bytes = 0;  ///< that it adds
  };

  std::optional<Loan> lend(Backend& backend, const Checkpoint& checkpoint,
                           const TensorSpec& wanted) const {
    const auto own = std::ranges::find(spec_.tensors, wanted.name, &TensorSpec::name);
    if (own == spec_.tensors.end() || own->shape != wanted.shape ||
        own->held_shape() != wanted.held_shape() || own->count < wanted.count ||
        block_->matrices.at(wanted.name).source) {
      return std::nullopt;
    }
    std::vector<int32_t> places;
    const Interval held = wanted.held().matrices;
    for (int64_t expert = held.begin; expert < held.end(); ++expert) {
      const auto place = find(checkpoint.locate_matrix(spec_.full_name(wanted, expert), own->shape),
                              *own, places.empty() ? 0 : places.back() + 1);
      if (!place) {
        return std::nullopt;
      }
      places.push_back(*place);
    }
    const std::shared_ptr<const Weight>& stack = block_->matrices.at(wanted.name).weight;
    if (own->held_count() == 1 && held.count == 1) {
      return Loan{{stack}};
    }
    const std::shared_ptr<const Weight> chosen = backend.select_matrices(stack, places);
    return Loan{{chosen}, chosen->bytes()};
  }

 private:
  /// Pruning keeps the experts' order, so the search starts after the last one found. Matrices
  /// that differ nearly always do so in their first bytes.
  std::optional<int32_t> find(const StoredMatrix& wanted, const TensorSpec& own,
                              int64_t start) const {
    const Interval held = own.held().matrices;
    for (int64_t tried = 0; tried < held.count; ++tried) {
      const int64_t place = (start + tried) % held.count;
      const std::string name = spec_.full_name(own, held.begin + place);
      if (same_matrix(wanted, checkpoint_.locate_matrix(name, own.shape))) {
        return static_cast<int32_t>(place);
      }
    }
    return std::nullopt;
  }

  const Checkpoint& checkpoint_;
  const BlockSpec& spec_;
  std::shared_ptr<const Block> block_;
};

std::optional<Lender> lender_of(const Donor* donor, const std::string& prefix) {
  for (size_t index = 0; donor != nullptr && index < donor->table->blocks.size(); ++index) {
    if (donor->table->blocks[index].prefix == prefix) {
      return Lender(*donor, index);
    }
  }
  return std::nullopt;
}

}  // namespace

SharedLoad::SharedLoad(Backend& backend, const Checkpoint& checkpoint, const TensorTable& table,
                       const Donor* donor, Parameters* routers)
    : backend_(backend), checkpoint_(checkpoint), routers_(routers) {
  for (const BlockSpec& spec : table.blocks) {
    const std::optional<Lender> lender = lender_of(donor, spec.prefix);
    BlockSpec& own = own_.blocks.emplace_back(BlockSpec{spec.prefix});
    Borrowed& borrowed = borrowed_.emplace_back();
    for (const TensorSpec& tensor : spec.tensors) {
      const bool trained = tensor.role == Role::router && routers != nullptr;
      const bool shareable = lender && !trained && !tensor.is_vector();
      if (const auto loan = shareable ? lender->lend(backend, checkpoint, tensor) : std::nullopt) {
        borrowed.block.matrices[tensor.name] = loan->matrix;
        borrowed.bytes += loan->matrix.weight->bytes() - loan->bytes;
      } else {
        own.tensors.push_back(tensor);
      }
    }
  }
}

std::unique_ptr<WeightStore> SharedLoad::load() const {
  const CheckpointSource source(backend_, checkpoint_, routers_);
  auto store = std::make_unique<ResidentWeights>();
  for (size_t index = 0; index < borrowed_.size(); ++index) {
    const auto& [lent, bytes] = borrowed_[index];
    Block block = source.load(own_.blocks[index]);
    block.matrices.insert(lent.matrices.begin(), lent.matrices.end());
    store->add(std::move(block), bytes);
  }
  return store;
}

}  // namespace nybble
