#include "train/teacher.h"

namespace nybble {

void LiveTeacher::check(const Model& student, std::span<const Example> examples) const {
  require_one_vocabulary(*model_.model, student);
  const Shard& shard = model_.model->shard();
  require(shard.alone() || (shard.ranks.size() == student.shard().ranks.size() &&
                            shard.layout.tp == student.shard().layout.tp),
          "a teacher on several ranks must have the student's ranks and --tp");
  check_examples(*model_.model, examples);
}

std::vector<Teacher::Judge> LiveTeacher::prepare(std::span<const Example> /*examples*/,
                                                 std::span<const Pack> packs,
                                                 int64_t batch_tokens) const {
  std::vector<Judge> judges;
  for (const Tensor& states : model_.states(packs, batch_tokens)) {
    judges.emplace_back([this, states](int64_t first, const CandidateLogits& student) {
      return compare_logits(model_, states.row_range(first, student.logits.rows()), student);
    });
  }
  return judges;
}

}  // namespace nybble
