#pragma once

#include <ostream>
#include <span>
#include <string_view>

#include "core/tensor.h"

namespace nybble {

/// Writes the pickle of a dictionary of f32 matrices, as torch itself would. It names no function
/// but torch's own two for rebuilding a tensor, since SGLang's unpickler refuses the others.
class TorchPickle {
 public:
  explicit TorchPickle(std::ostream& out);

  void add(std::string_view name, Shape shape, std::span<const float> values);
  void finish();

 private:
  std::ostream* out_;
};

}  // namespace nybble
