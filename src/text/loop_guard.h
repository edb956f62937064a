#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace nybble {

/// Notices when text has stopped saying anything new.
///
/// A passage is the 64 bytes that end at some place. Text loops when few of the passages in its
/// last 1, 2, 4, 8, 16 or 32 KiB differ from each other. That holds of a block written over and
/// over, and of a few sentences reused in any order. It does not hold of tables, lists or code,
/// where each byte that differs makes 64 new passages. The numbers of a list's items are left
/// out, and text that is not mostly words (a matrix of zeros, a ruled line) is given longer.
///
/// The verdict depends on the bytes alone, not on how they are split. Time per byte and memory
/// are bounded.
class LoopGuard {
 public:
  /// Whether the text has looped, in this piece or before.
  bool feed(std::string_view text);

  /// A sentence for the user; empty until the text loops.
  std::string reason() const;

  /// The bytes read, up to the one that showed the loop.
  int64_t offset() const { return offset_; }

 private:
  static constexpr size_t kPassage = 64;
  static constexpr std::array<size_t, 6> kSpans = {1024, 2048, 4096, 8192, 16384, 32768};

  struct Place {
    uint64_t passage = 0;  ///< its hash
    unsigned char byte = 0;
    bool in_word = false;
    bool recurs = false;  ///< a later place has the same passage
  };

  struct Counts {
    size_t distinct = 0;
    size_t in_words = 0;
  };

  void read(unsigned char byte);
  void add(unsigned char byte);
  bool is_in_word(unsigned char byte);
  Place& place(size_t position) { return places_[position % kSpans.back()]; }

  int64_t offset_ = 0;
  size_t looping_span_ = 0;
  bool at_line_start_ = true;
  std::string item_number_;  ///< what opens the line, until its meaning is known
  bool in_word_ = false;

  size_t length_ = 0;
  uint64_t passage_ = 0;
  std::vector<Place> places_;                    ///< a ring of the longest span
  std::unordered_map<uint64_t, size_t> latest_;  ///< the last place of each passage in the ring
  std::array<Counts, kSpans.size()> counts_{};
};

}  // namespace nybble
