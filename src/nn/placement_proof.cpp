#include "nn/placement_proof.h"

#include <bit>

#include "core/random.h"

namespace nybble {
namespace {

/// Of the values as `parameter` computes with them.
uint64_t hash(const Parameter& parameter, const std::string& name, const Piece& piece,
              const std::vector<float>& values) {
  const uint64_t seed = named_seed(0, name);
  const bool rounds = parameter.value.dtype() == DType::bf16;
  const int64_t width = parameter.whole_shape().cols;
  const float* value = values.data();
  uint64_t sum = 0;
  for (int64_t row = piece.rows.begin; row < piece.rows.end(); ++row) {
    for (int64_t col = piece.cols.begin; col < piece.cols.end(); ++col, ++value) {
      const uint64_t bits = rounds ? float_to_bf16(*value) : std::bit_cast<uint32_t>(*value);
      sum += (bits + 1) * (random_bits(seed, row * width + col) | 1U);
    }
  }
  return sum;
}

uint64_t held_hash(Backend& backend, const Parameter& parameter) {
  uint64_t sum = 0;
  for (size_t part = 0; part < parameter.names.size(); ++part) {
    sum += hash(parameter, parameter.names[part], parameter.placement->own(),
                read_floats(backend, parameter.part(parameter.value, part)));
  }
  return sum;
}

}  // namespace

void PlacementProof::expect(const std::string& name, const std::vector<float>& whole) {
  const size_t index = parameters_->index_of(name);
  const Parameter& parameter = parameters_->all()[index];
  const auto [rows, cols] = parameter.whole_shape();
  expected_.resize(parameters_->all().size());
  expected_[index] += hash(parameter, name, {.rows = {0, rows}, .cols = {0, cols}}, whole);
}

void PlacementProof::check(Backend& backend, const std::string& source) const {
  const std::span<const Parameter> parameters = parameters_->all();
  const size_t count = parameters.size();
  std::vector<uint64_t> own = expected_;
  own.resize(count);
  for (const Parameter& parameter : parameters) {
    own.push_back(held_hash(backend, parameter));
  }
  const Communicator ranks = parameters_->ranks();
  const std::vector<uint64_t> all = ranks.all_gather_values(own);

  for (size_t index = 0; index < count; ++index) {
    const auto held = [&](int rank) { return all[(2 * rank + 1) * count + index]; };
    const std::string& name = parameters[index].whole_names.front();
    uint64_t missing = 0;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const int first = parameters[index].placement->first_holder(rank);
      require(held(rank) == held(first), "ranks ", first, " and ", rank, " loaded ", name, " of ",
              source, " differently: do they see the same file?");
      missing += all[2 * rank * count + index] - (first == rank ? held(rank) : 0);
    }
    require(missing == 0, "the ranks' pieces of ", name,
            " and its stack do not add up to those of ", source,
            ": do all ranks see the same file?");
  }
}

}  // namespace nybble
