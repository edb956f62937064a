#include "nn/weight_survey.h"

#include <algorithm>
#include <numeric>

namespace nybble {
namespace {

/// What a GPU adds for each matrix of a stack.
constexpr int64_t kTableBytes = 24;

bool is_mixture(const StackForm& stack) {
  return stack.spec->role == Role::routed_expert && stack.count() > 1;
}

std::vector<int64_t> rows_of_experts(const std::vector<StackForm>& stacks) {
  std::vector<int64_t> rows;
  for (const StackForm& stack : stacks) {
    if (is_mixture(stack)) {
      rows.push_back(stack.row_bytes);
    }
  }
  return rows;
}

int64_t sum_of(const std::vector<int64_t>& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

StackForm form_of(const Link& link, const WeightSource& source, const BlockSpec& block,
                  const TensorSpec& tensor) {
  StackForm form{&block, &tensor, tensor.held_shape()};
  for (int64_t index = 0; index < tensor.held_count(); ++index) {
    form.encodings.push_back(source.encoding(block, tensor, index));
    form.row_bytes = std::max(form.row_bytes, link.matrix_bytes(form.encodings.back(), form.shape));
  }
  return form;
}

}  // namespace

WeightSurvey::WeightSurvey(const Link& link, const TensorTable& table, const WeightSource& source) {
  for (const BlockSpec& block : table.blocks) {
    std::vector<StackForm>& forms = stacks.emplace_back();
    for (const TensorSpec& tensor : block.tensors) {
      if (source.stays(tensor)) {
        sizes.fixed += tensor.held_shape().size() * size_of(DType::f32);
      } else {
        forms.push_back(form_of(link, source, block, tensor));
        sizes.fixed += forms.back().count() > 1 ? forms.back().count() * kTableBytes : 0;
      }
    }
    const std::vector<int64_t> rows = rows_of_experts(forms);
    if (!rows.empty() && (expert_rows.empty() || sum_of(rows) < sum_of(expert_rows))) {
      expert_rows = rows;
    }
  }

  sizes.expert_bytes = sum_of(expert_rows);
  for (std::vector<StackForm>& forms : stacks) {
    const bool usual = rows_of_experts(forms) == expert_rows;
    WeightSizes::Block& size = sizes.blocks.emplace_back();
    for (StackForm& form : forms) {
      form.cached = usual && is_mixture(form);
      if (form.cached) {
        size.experts = form.count();
        size.dense += form.bytes() - form.count() * form.row_bytes;
      } else {
        size.dense += form.bytes();
      }
    }
  }
}

}  // namespace nybble
