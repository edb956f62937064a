#pragma once

#include <cstddef>
#include <vector>

#include "comm/layout.h"

namespace nybble {

/// Some rows and columns of each of some matrices of a stack.
struct Piece {
  Interval matrices;
  Interval rows;
  Interval cols;

  Shape shape() const { return {rows.count, cols.count}; }
  bool operator==(const Piece&) const = default;
};

/// Which piece of one stack of matrices each rank holds. Two pieces are equal or do not overlap.
class Placement {
 public:
  /// Fails unless `pieces`, by rank, cover the stack exactly.
  Placement(Communicator ranks, int64_t matrices, Shape shape, std::vector<Piece> pieces);

  const Communicator& ranks() const { return ranks_; }
  Shape shape() const { return shape_; }  ///< of each whole matrix
  const std::vector<Piece>& pieces() const { return pieces_; }
  const Piece& own() const { return pieces_[ranks_.rank()]; }

  /// The ranks that hold this rank's piece.
  Communicator copies() const;
  /// The lowest rank that holds the piece of `rank`.
  int first_holder(int rank) const;
  bool first_copy() const { return first_holder(ranks_.rank()) == ranks_.rank(); }

  /// This rank's elements of a whole f32 matrix, which may have any alignment.
  std::vector<float> cut(const void* whole) const;

  /// One whole matrix, at rank 0 and at those that hold it whole. Elsewhere the result is empty.
  /// Every rank calls it, with its elements of that matrix if it has any.
  std::vector<float> gather(int64_t matrix, std::vector<float> own_elements) const;

 private:
  Communicator ranks_;
  Shape shape_;
  std::vector<Piece> pieces_;
};

}  // namespace nybble
