#pragma once

#include <span>
#include <vector>

#include "nn/adapter.h"

namespace nybble {

/// The adapters of one pass: none, one for all rows, or several that each own some rows. A row has
/// the same values in each case.
class Adapters {
 public:
  static constexpr size_t kMost = kMostTerms - 1;

  /// May be null.
  Adapters(const Adapter* adapter = nullptr);  // NOLINT(google-explicit-constructor)
  /// `owners`, i32, gives each row's place in `adapters`, or -1 for none: see Batch::owners.
  Adapters(std::vector<const Adapter*> adapters, Tensor owners);

  std::span<const Adapter* const> all() const { return adapters_; }
  /// Absent unless rows may differ.
  const Tensor& owners() const { return owners_; }

  /// The same for the i32 `rows`; or, if they are absent, for all.
  Adapters of_rows(Backend& backend, const Tensor& rows) const;

 private:
  std::vector<const Adapter*> adapters_;
  Tensor owners_;
};

}  // namespace nybble
