#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nn/adapter.h"

namespace nybble {

/// An adapter that does not change while the engine has it.
struct ServedAdapter {
  std::shared_ptr<const Adapter> adapter;
  std::string identity;  ///< adapters with the same one share cached prefixes
  int64_t number = 0;    ///< how many the engine had before it: an order that all ranks agree on
};

/// Null stands for the base model.
using SharedAdapter = std::shared_ptr<const ServedAdapter>;

/// 128 bits that depend on all that the adapter computes with: its layers, scales and values.
/// `between` is called after each matrix, and may use the back end.
std::string content_digest(const Adapter& adapter, const std::function<void()>& between);

}  // namespace nybble
