#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "format/pruning_record.h"
#include "format/shards.h"

namespace nybble {

/// The layer that a tensor or module belongs to, if its name says.
std::optional<int64_t> layer_of(const std::string& name);

/// Whether a tensor has a row for each expert: a router's, or one that stacks experts.
bool spans_experts(const std::string& name);

/// What pruning makes of a tensor's or a module's name: nothing if its expert is gone.
std::optional<std::string> pruned_name(const std::string& name, const PruningRecord& record);

/// A tensor of the pruned checkpoint. Its bytes are all the source's.
struct PrunedTensor {
  struct Range {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  TensorHeader header;
  const StoredTensor* source = nullptr;
  std::vector<Range> ranges;  ///< of the source, in order

  void append_to(ShardWriter& writer) const;
};

/// What is left of `source`, which holds tensors as files name and stack them.
std::vector<PrunedTensor> prune_tensors(const TensorMap& source, const PruningRecord& record);

}  // namespace nybble
