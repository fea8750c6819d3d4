// Prefetches memory a little at a time, from inside loops that are busy with something else.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tensor/memory.h"

namespace halfpipe::simd {

// A burst of prefetches would stall until they had all been issued, and so overlap with nothing.
class Lookahead {
 public:
  Lookahead() = default;
  // Covers `runs` runs of `run_bytes` that are `stride` bytes apart, within about `beats` beats.
  Lookahead(const std::byte* start, int64_t runs, int64_t run_bytes, int64_t stride, int64_t beats)
      : next_(start),
        run_lines_((run_bytes + kCacheLineBytes - 1) / kCacheLineBytes),
        left_in_run_(run_lines_),
        gap_(stride - run_lines_ * kCacheLineBytes),
        left_(runs * run_lines_),
        per_beat_(beats > 1 ? (left_ + beats - 1) / beats : left_) {}

  bool done() const { return left_ <= 0; }

  [[gnu::always_inline]] void Beat() {
    if (done()) return;
    left_ -= per_beat_;
    for (int64_t line = 0; line < per_beat_; ++line) {
      __builtin_prefetch(next_, /*rw=*/0, /*locality=*/2);
      next_ += kCacheLineBytes;
      if (--left_in_run_ == 0) {
        next_ += gap_;
        left_in_run_ = run_lines_;
      }
    }
  }

 private:
  const std::byte* next_ = nullptr;
  int64_t run_lines_ = 0;
  int64_t left_in_run_ = 0;
  int64_t gap_ = 0;
  int64_t left_ = 0;
  int64_t per_beat_ = 0;
};

}  // namespace halfpipe::simd
