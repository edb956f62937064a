#pragma once

// Comparing what the engine answers.

#include <gtest/gtest.h>

#include "engine/engine.h"
#include "engine/scoring.h"

namespace nybble {

inline Example as_example(const Request& request, const Completion& completion) {
  std::vector<Token> tokens = request.prompt;
  tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
  return Example::from(tokens, std::ssize(request.prompt));
}

inline void expect_same(const Scored& actual, const Scored& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.logprobs, expected.logprobs);
  EXPECT_EQ(actual.top, expected.top);
  EXPECT_EQ(actual.chosen, expected.chosen);
}

inline void expect_same(const std::vector<Completion>& actual,
                        const std::vector<Completion>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    SCOPED_TRACE(str("request ", index));
    expect_same(actual[index], expected[index]);
    expect_same(actual[index].prompt, expected[index].prompt);
    EXPECT_EQ(actual[index].routed_experts, expected[index].routed_experts);
  }
}

/// The answer of a new engine that neither shares, works ahead nor drafts.
inline Completion alone(const Model& model, const Request& request,
                        const Adapter* adapter = nullptr, bool fp8_cache = false) {
  Engine engine(model, {.fp8_cache = fp8_cache, .prefix_cache = false, .overlap = false});
  return engine.generate({&request, 1}, adapter).front();
}

}  // namespace nybble
