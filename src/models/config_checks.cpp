#include "models/config_checks.h"

#include "format/matrix.h"

namespace nybble {

int64_t read_width(const Settings& file, const std::string& key, int64_t fallback) {
  const int64_t value = file.integer(key, fallback, 1, kLargestWidth);
  file.check(value > 0 && value % kNvfp4Block == 0, key, "widths must be multiples of ",
             kNvfp4Block, ", and this one is ", value);
  return value;
}

void check_router(const Settings& file, const MixtureConfig& mixture) {
  const int64_t layers = std::ssize(mixture.layers);
  file.check(mixture.experts * layers <= kMostExperts, "num_hidden_layers", "with ",
             mixture.experts, " experts a layer, that passes the limit of ", kMostExperts,
             " in all");
  const RouterRule& rule = mixture.rule;
  const int64_t group_size = mixture.experts / rule.groups;
  file.check(mixture.experts % rule.groups == 0 && (rule.groups == 1 || group_size >= 2), "n_group",
             "the ", mixture.experts, " experts do not form that many equal groups of two or more");
  file.check(rule.kept_groups <= rule.groups, "topk_group", "it exceeds n_group");
  file.check(rule.top_k <= group_size * rule.kept_groups, "num_experts_per_tok",
             "a token has only ", group_size * rule.kept_groups, " experts to choose from");
}

}  // namespace nybble
