#pragma once

#include <filesystem>

#include "models/model.h"

namespace nybble {

/// A frozen model that holds only what its teacher does not, and whose routers may be trained.
class Student {
 public:
  /// `teacher` may be null. If not, the student runs on its back end and with its activations,
  /// whatever `options` say, and shares the weights that are the same in both: see `SharedLoad`.
  /// If the rest pass its bound, it streams and shares nothing. Nor does it share if its own
  /// layout, which by default is the teacher's, cuts the weights otherwise.
  Student(const std::filesystem::path& folder, const ModelOptions& options, const Model* teacher,
          bool trains_routers);

  Model& model() { return model_; }
  /// Empty unless they are trained.
  Parameters& routers() { return routers_; }
  /// The routers' root mean square over the root of their width. Adam moves every weight by about
  /// its rate, and a row's moves add up: so a step at this rate can change a logit by its own size.
  double router_scale() const;

 private:
  Parameters routers_;
  Model model_;
};

/// The checks of loading a student that need no weight to be read.
void check_student(const std::filesystem::path& folder, bool trains_routers);

/// Tells checkpoints apart by their tensors' names, shapes and first 4 KiB, wherever they lie.
uint64_t weights_digest(const std::filesystem::path& folder);

}  // namespace nybble
