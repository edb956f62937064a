#pragma once

#include <string>
#include <vector>

#include "autograd/parameters.h"

namespace nybble {

/// Checks that sharded parameters hold what a file does. Each side sums a hash of every element's
/// name, row, column and value: the file's from whole matrices, and the ranks' from what they read
/// back from their devices.
class PlacementProof {
 public:
  explicit PlacementProof(const Parameters& parameters) : parameters_(&parameters) {}

  /// One rank or another is to show each whole matrix once.
  void expect(const std::string& name, const std::vector<float>& whole);

  /// Fails on every rank, naming the tensor, unless the pieces add up and their copies agree.
  void check(Backend& backend, const std::string& source) const;

 private:
  const Parameters* parameters_;
  std::vector<uint64_t> expected_;  ///< by parameter
};

}  // namespace nybble
