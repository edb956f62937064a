#include "text/loop_guard.h"

#include <utility>

#include "core/error.h"

namespace nybble {
namespace {

/// A span loops when at most one passage in this many is distinct.
constexpr size_t kRepeats = 5;

/// The same, and the shortest span, for text that is not mostly words.
constexpr size_t kWordlessRepeats = 16;
constexpr size_t kWordlessSpan = 4096;

constexpr size_t kLongestItemNumber = 6;

/// Of the rolling hash: a passage is a polynomial in it, modulo 2^64.
constexpr uint64_t kBase = 0x9E3779B97F4A7C15;

constexpr uint64_t power(uint64_t base, size_t exponent) {
  uint64_t result = 1;
  for (size_t i = 0; i < exponent; ++i) {
    result *= base;
  }
  return result;
}

}  // namespace

bool LoopGuard::feed(std::string_view text) {
  for (size_t at = 0; at < text.size() && looping_span_ == 0; ++at) {
    ++offset_;
    read(static_cast<unsigned char>(text[at]));
  }
  return looping_span_ != 0;
}

std::string LoopGuard::reason() const {
  return looping_span_ == 0 ? "" : str("the last ", looping_span_, " bytes repeat themselves");
}

/// Leaves out a number that opens a line, with the ". " or ") " after it.
void LoopGuard::read(unsigned char byte) {
  const bool marked = item_number_.ends_with('.') || item_number_.ends_with(')');
  const bool continues =
      (byte >= '0' && byte <= '9') || (!item_number_.empty() && (byte == '.' || byte == ')'));
  if (at_line_start_ && !marked && continues && item_number_.size() < kLongestItemNumber) {
    item_number_ += static_cast<char>(byte);
    return;
  }
  const bool indents = at_line_start_ && item_number_.empty() && (byte == ' ' || byte == '\t');
  at_line_start_ = byte == '\n' || indents;
  if (!marked || byte != ' ') {
    for (const char held : item_number_) {
      add(static_cast<unsigned char>(held));
    }
  }
  item_number_.clear();
  add(byte);
}

/// Letters of any script. UTF-8's lead byte 0xE2 opens punctuation, arrows, boxes and blocks.
bool LoopGuard::is_in_word(unsigned char byte) {
  if (byte < 0x80) {
    in_word_ = (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z';
  } else if (byte >= 0xC0) {
    in_word_ = byte != 0xE2;
  }
  return in_word_;
}

void LoopGuard::add(unsigned char byte) {
  const size_t now = length_++;
  constexpr uint64_t kOldestWeight = power(kBase, kPassage);
  passage_ = passage_ * kBase + byte;
  if (now >= kPassage) {
    passage_ -= kOldestWeight * place(now - kPassage).byte;
  }

  // Each span loses its oldest place. A passage is counted at the last place that has it.
  for (size_t i = 0; i < kSpans.size() && kSpans[i] <= now; ++i) {
    const Place& oldest = place(now - kSpans[i]);
    counts_[i].distinct -= oldest.recurs ? 0 : 1;
    counts_[i].in_words -= oldest.in_word ? 1 : 0;
  }
  if (now < kSpans.back()) {
    places_.emplace_back();
  } else if (!place(now).recurs) {
    latest_.erase(place(now).passage);
  }

  place(now) = {passage_, byte, is_in_word(byte), false};
  const auto [latest, is_new] = latest_.try_emplace(passage_, now);
  const size_t gap = is_new ? kSpans.back() : now - latest->second;
  if (!is_new) {
    place(std::exchange(latest->second, now)).recurs = true;
  }

  for (size_t i = 0; i < kSpans.size(); ++i) {
    const size_t span = kSpans[i];
    Counts& counts = counts_[i];
    counts.distinct += gap >= span ? 1 : 0;
    counts.in_words += place(now).in_word ? 1 : 0;
    const bool loops = 2 * counts.in_words >= span
                           ? counts.distinct * kRepeats <= span
                           : span >= kWordlessSpan && counts.distinct * kWordlessRepeats <= span;
    if (loops && length_ >= span && looping_span_ == 0) {
      looping_span_ = span;
    }
  }
}

}  // namespace nybble
