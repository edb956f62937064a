#pragma once

#include <cstddef>
#include <string_view>

#include "ops/projection.h"
#include "ops/routing.h"

namespace nybble {

/// Watches a forward pass, from Context::observer. Blocks and modules go by the tensor table's
/// numbers and names. It changes no result, and must not write to what it is shown.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  /// A linear layer's input. Layers that read the same input are shown the same tensor in turn.
  /// kv_b_proj is shown the normed latents, which its unabsorbed form reads.
  virtual void input(const Context& /*ctx*/, size_t /*block*/, std::string_view /*module*/,
                     const Tensor& /*x*/, const Grouping& /*grouping*/) {}

  /// A mixture's choices, and its routed experts' outputs before the gates: a row for each choice.
  virtual void experts(const Context& /*ctx*/, size_t /*block*/, const Routing& /*routing*/,
                       const Tensor& /*outputs*/) {}

  /// A layer's indexer's choices, if it made any: see Backend::select_keys.
  virtual void selection(const Context& /*ctx*/, size_t /*block*/, const Tensor& /*selection*/) {}
};

}  // namespace nybble
