#include "train/teacher.h"

namespace nybble {

void LiveTeacher::check(const Model& student, std::span<const Example> examples) const {
  require_one_vocabulary(*model_.model, student);
  check_examples(*model_.model, examples);
}

Teacher::Judge LiveTeacher::prepare(std::span<const Example> /*examples*/, const Pack& pack) const {
  return [this, states = model_.states(pack)](int64_t first, const CandidateLogits& student) {
    return compare_logits(model_, states.row_range(first, student.logits.rows()), student);
  };
}

}  // namespace nybble
