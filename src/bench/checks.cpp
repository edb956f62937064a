#include "bench/checks.h"

#include <vector>

#include "engine/scoring.h"

namespace nybble::bench {

bool scores_alike(const Model& model, const Adapter* adapter, const Request& request,
                  const Completion& completion) {
  std::vector<Token> tokens = request.prompt;
  tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
  const Example example = Example::from(tokens, std::ssize(request.prompt));
  return score(model, {&example, 1}, {.adapter = adapter}).front() == completion.logprobs;
}

}  // namespace nybble::bench
