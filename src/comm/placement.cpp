#include "comm/placement.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/backend.h"

namespace nybble {
namespace {

bool meet(Interval a, Interval b) {
  return std::max(a.begin, b.begin) < std::min(a.end(), b.end());
}

bool meet(const Piece& a, const Piece& b) {
  return meet(a.matrices, b.matrices) && meet(a.rows, b.rows) && meet(a.cols, b.cols);
}

}  // namespace

Placement::Placement(Communicator ranks, int64_t matrices, Shape shape, std::vector<Piece> pieces)
    : ranks_(std::move(ranks)), shape_(shape), pieces_(std::move(pieces)) {
  require(std::ssize(pieces_) == ranks_.size(), pieces_.size(), " pieces for ", ranks_.size(),
          " ranks");
  int64_t covered = 0;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (first_holder(rank) != rank) {
      continue;
    }
    const Piece& piece = pieces_[rank];
    const auto overlaps = [&](const Piece& other) { return meet(piece, other); };
    require(std::none_of(pieces_.begin(), pieces_.begin() + rank, overlaps), "rank ", rank,
            "'s piece of a tensor of ", shape, " overlaps another's");
    covered += piece.matrices.count * piece.shape().size();
  }
  require(covered == matrices * shape.size(), "the ranks hold ", covered, " of the elements of ",
          matrices, " matrices of ", shape);
}

Communicator Placement::copies() const {
  std::vector<int> holders;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (pieces_[rank] == own()) {
      holders.push_back(rank);
    }
  }
  return ranks_.split(holders);
}

int Placement::first_holder(int rank) const {
  return static_cast<int>(std::ranges::find(pieces_, pieces_[rank]) - pieces_.begin());
}

std::vector<float> Placement::cut(const void* whole) const {
  const Piece& piece = own();
  std::vector<float> elements(piece.shape().size());
  for (int64_t row = 0; row < piece.rows.count; ++row) {
    const int64_t first = (piece.rows.begin + row) * shape_.cols + piece.cols.begin;
    std::memcpy(&elements[row * piece.cols.count],
                static_cast<const std::byte*>(whole) + first * sizeof(float),
                piece.cols.count * sizeof(float));
  }
  return elements;
}

std::vector<float> Placement::gather(int64_t matrix, std::vector<float> own_elements) const {
  Backend& backend = *ranks_.backend();
  const bool holds_whole = own().matrices.holds(matrix) && own().shape() == shape_;
  if (ranks_.rank() != 0) {
    if (own().matrices.holds(matrix) && first_copy()) {
      ranks_.send(backend.upload(own_elements), 0);
    }
    return holds_whole ? std::move(own_elements) : std::vector<float>();
  }

  std::vector<float> whole(shape_.size());
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const Piece& piece = pieces_[rank];
    if (!piece.matrices.holds(matrix) || first_holder(rank) != rank) {
      continue;
    }
    const Shape flat{1, piece.shape().size()};
    const std::vector<float> elements =
        rank == 0 ? own_elements : backend.download<float>(ranks_.receive(DType::f32, flat, rank));
    for (int64_t row = 0; row < piece.rows.count; ++row) {
      std::copy_n(&elements[row * piece.cols.count], piece.cols.count,
                  &whole[(piece.rows.begin + row) * shape_.cols + piece.cols.begin]);
    }
  }
  return whole;
}

}  // namespace nybble
