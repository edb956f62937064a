#pragma once

#include <vector>

#include "engine/request.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"
#include "engine/score_sheet.h"
#include "engine/served_adapter.h"

namespace nybble {

/// A request that the engine has taken on, and how far it has come.
struct Job {
  Job(Request asked, SharedAdapter shared, int64_t context_length, int64_t draft_steps);

  int64_t prompt_size() const { return std::ssize(request.prompt); }
  const Adapter* factors() const { return adapter ? adapter->adapter.get() : nullptr; }
  Sharing sharing() const;

  /// The position of the first prompt token that is yet to be scored, or the prompt's size.
  int64_t unscored() const;

  /// The draw of the next token, or of the one after `ahead` of the drafts.
  Draw draw(int64_t ahead) const;
  ScoreSheet::Row sheet_row() const;

  /// Counts a generated token, and says whether it is the last.
  Finish count(Token token);

  Request request;
  SharedAdapter adapter;
  int64_t limit = 0;  ///< of generated tokens
  int64_t generated = 0;
  TokenCounts counts;
  std::vector<int32_t> mask;  ///< for the next token
  std::vector<Token> drafts;  ///< for the tokens after the latest; any tokens will do
  /// While its next token, or its drafts, are still on the device: their column there.
  int32_t source = -1;

  Scored prompt;               ///< until its first event
  int64_t cached_tokens = -1;  ///< negative until it has run
  bool damaged = false;        ///< its logits were not finite
  bool blamed = false;         ///< for a step that failed; the second time ends it
  DraftCounts draft_counts;
  std::vector<int32_t> routes;
  std::vector<int32_t> keys;
};

}  // namespace nybble
