#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "autograd/parameters.h"
#include "backend/link.h"

namespace nybble {

/// Where an adapter that lives on the host appears on the device. Even and odd blocks each share
/// their memory, so that one block can arrive while its neighbour is in use.
class AdapterWindows {
 public:
  /// The back end must outlive it.
  explicit AdapterWindows(Backend& backend) : backend_(&backend) {}

  /// Returns the device's tensor for `value`, the block's factor of that name.
  Tensor add(size_t block, const std::string& name, const Tensor& value);

  /// Starts bringing a block's values, unless those of this revision are there.
  void prefetch(size_t block, const Parameters::Revision& revision);
  /// The same, and the back end's later calls wait for them.
  void fetch(size_t block, const Parameters::Revision& revision);

 private:
  struct Window {
    Tensor memory;
    size_t block = 0;
    Parameters::Revision revision;  ///< null until it shows that block
  };

  struct Factor {
    Tensor value;
    Window* window = nullptr;
  };

  Backend* backend_;
  /// By the block's parity, the name and the shape.
  std::map<std::tuple<size_t, std::string, int64_t, int64_t>, Window> windows_;
  std::map<size_t, std::vector<Factor>> factors_;
  size_t arriving_block_ = 0;
  Transfer arriving_;
};

}  // namespace nybble
