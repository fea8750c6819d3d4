// Prefetches memory a little at a time, from inside loops that are busy with something else.
#pragma once

#include <algorithm>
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
      : first_(start), runs_(runs), stride_(stride) {
    const bool is_aligned = (reinterpret_cast<intptr_t>(start) | stride) % kCacheLineBytes == 0;
    lines_left_ = (run_bytes + kCacheLineBytes - 1) / kCacheLineBytes + (is_aligned ? 0 : 1);
    const int64_t beats_per_line = std::max<int64_t>(beats / lines_left_, 1);
    per_beat_ = (runs + beats_per_line - 1) / beats_per_line;
  }

  bool done() const { return lines_left_ == 0; }

  // Takes the first line of every run, then the second, and so on.
  [[gnu::always_inline]] void Beat() {
    if (done()) return;
    const int64_t end = std::min(run_ + per_beat_, runs_);
    for (int64_t run = run_; run < end; ++run) {
      __builtin_prefetch(first_ + run * stride_, /*rw=*/0, /*locality=*/2);
    }
    run_ = end;
    if (end < runs_) return;
    run_ = 0;
    first_ += kCacheLineBytes;
    --lines_left_;
  }

 private:
  const std::byte* first_ = nullptr;
  int64_t runs_ = 0;
  int64_t stride_ = 0;
  int64_t lines_left_ = 0;  // of each run
  int64_t per_beat_ = 0;
  int64_t run_ = 0;
};

}  // namespace halfpipe::simd
