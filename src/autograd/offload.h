#pragma once

namespace nybble {

/// What waits in host memory, and crosses to the device a layer at a time. None changes a bit.
struct Offload {
  bool activations = false;  ///< the layers' inputs, which the backward pass needs
  bool gradients = false;    ///< an adapter's
  bool optimizer = false;    ///< an adapter's f32 values, and AdamW's moments
  bool adapter = false;      ///< the values that the model computes with
};

}  // namespace nybble
