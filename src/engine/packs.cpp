#include "engine/packs.h"

namespace nybble {

void Pack::add(const Example& example, size_t index) {
  members.push_back(index);
  segments.push_back({std::span(example.tokens).first(example.targets.back())});
  for (const int32_t position : example.targets) {
    outputs.push_back(rows + position - 1);
    targets.push_back(example.tokens[position]);
  }
  rows += example.targets.back();
}

void check_examples(const Model& model, std::span<const Example> examples) {
  for (size_t index = 0; index < examples.size(); ++index) {
    const Example& example = examples[index];
    const std::string what = str("sequence ", index + 1);
    model.check_sequence(example.tokens, what);
    int32_t previous = 0;
    for (const int32_t target : example.targets) {
      require(target > previous && target < std::ssize(example.tokens), what, " has ",
              example.tokens.size(), " tokens, and cannot have a target at ", target, " after ",
              previous);
      previous = target;
    }
  }
}

void add_to_packs(std::vector<Pack>& packs, const Example& example, size_t index,
                  int64_t batch_tokens) {
  if (example.targets.empty()) {
    return;
  }
  if (packs.empty() || packs.back().rows + example.targets.back() > batch_tokens) {
    packs.emplace_back();
  }
  packs.back().add(example, index);
}

std::vector<Pack> pack_examples(std::span<const Example> examples, int64_t batch_tokens) {
  std::vector<Pack> packs;
  for (size_t index = 0; index < examples.size(); ++index) {
    add_to_packs(packs, examples[index], index, batch_tokens);
  }
  return packs;
}

}  // namespace nybble
