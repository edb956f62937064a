#pragma once

// Kernels read a weight across its rows, which defeats the processor's own prefetching.

#include "backend/cpu/bf16/operands.h"

namespace nybble::cpu::NYBBLE_ISA {

/// Fetches a weight of whole rows in address order, more than 16 rows ahead of a kernel that reads
/// it once. It counts in steps of one row.
template <Encoding kEncoding>
class ReadAhead {
 public:
  static constexpr int64_t kStepBytes = Cursor<kEncoding>::kStepBytes;

  NYBBLE_INLINE explicit ReadAhead(const Matrix& w)
      : data_(address_of(w.data)), scales_(address_of(w.scales)), end_(w.rows * w.stride) {
    constexpr int64_t kMargin = 4096;
    const int64_t lead = least(end_, kLanes * w.stride + kMargin);
    for (int64_t steps = 0; steps * kStepBytes < lead; steps += kLanes) {
      fetch<kLanes>(claim(kLanes), 0);
    }
  }

  /// Fetches the scales of the next `steps`, and returns where their codes are, for `fetch`. Past
  /// the weight's end, those are the last ones again.
  NYBBLE_INLINE uintptr_t claim(int64_t steps) {
    constexpr int64_t kCodeBytesPerScale = kNvfp4Block / 2;
    const int64_t first = least(at_, end_ - steps * kStepBytes);
    at_ = first + steps * kStepBytes;
    if constexpr (kEncoding == Encoding::nvfp4) {
      for (; scales_at_ <= at_ / kCodeBytesPerScale; scales_at_ += 64) {
        prefetch(scales_ + scales_at_);
      }
    }
    return data_ + first;
  }

  /// Fetches the `index`-th kSteps of a claim.
  template <int kSteps>
  NYBBLE_INLINE static void fetch(uintptr_t claimed, int64_t index) {
#pragma GCC unroll 16
    for (int64_t line = 0; line < kSteps * kStepBytes; line += 64) {
      prefetch(claimed + index * kSteps * kStepBytes + line);
    }
  }

 private:
  uintptr_t data_;
  uintptr_t scales_;
  int64_t end_;
  int64_t at_ = 0;
  int64_t scales_at_ = 0;
};

/// Cache lines to fetch a few at a time, amid the multiplying.
struct Fetches {
  const uintptr_t* next;
  const uintptr_t* end;
  int64_t pace;

  NYBBLE_INLINE void tick() {
    for (const uintptr_t* last = next + least(pace, end - next); next < last; ++next) {
      prefetch(*next);
    }
  }
};

/// Lists the cache lines that the next packing will read.
class Lookahead {
 public:
  template <Encoding kEncoding>
  NYBBLE_INLINE void add(const Operand<kEncoding>& source) {
    const int64_t bytes = pieces_of(source.cols(), kStep) * Cursor<kEncoding>::kStepBytes;
    const int64_t lines = pieces_of(bytes, 64);
    int64_t count = count_;
    for (int64_t row = 0; bytes > 0 && row < source.rows() && count + lines < kCapacity; ++row) {
      // A line that a row's piece starts in the middle of came with the piece before.
      const Cursor<kEncoding> cursor = source.row(row);
      for (int64_t line = 0; line < lines; ++line) {
        lines_[count++] = address_of(cursor.data) + 64 * line + 63;
      }
      if constexpr (kEncoding == Encoding::nvfp4) {
        lines_[count++] = address_of(cursor.scales) + source.cols() / kNvfp4Block - 1;
      }
    }
    count_ = count;
  }

  NYBBLE_INLINE Fetches spread_over(int64_t ticks) const {
    return {lines_, lines_ + count_, pieces_of(count_, ticks)};
  }

 private:
  static constexpr int64_t kCapacity = 1024;

  uintptr_t lines_[kCapacity];
  int64_t count_ = 0;
};

}  // namespace nybble::cpu::NYBBLE_ISA
