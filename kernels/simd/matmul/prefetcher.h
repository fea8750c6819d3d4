// Software prefetching, spread over the iterations of a loop that works on other data.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/processor.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::simd {

// A burst of prefetches would stall the core until all were issued, and so overlap with no work.
// Instead, the owner describes the memory that it needs next and estimates how many times its loops
// will call Tick(). Each tick then prefetches an equal share of the cache lines into L2. A
// default-constructed Prefetcher does nothing.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Covers `runs` contiguous ranges of `run_bytes` each, `stride` bytes apart, within about `ticks`
  // ticks. It takes one range after another if the CPU prefers a single memory stream, and
  // otherwise one line of each range in rotation.
  Prefetcher(const std::byte* start, int64_t runs, int64_t run_bytes, int64_t stride, int64_t ticks)
      : next_(start) {
    const bool is_aligned = (reinterpret_cast<intptr_t>(start) | stride) % kCacheLineBytes == 0;
    const int64_t lines = DivideUp(run_bytes, kCacheLineBytes) + (is_aligned ? 0 : 1);
    if (PreferredStreams() == 1 && stride == run_bytes) {
      Sweep(1, 0, DivideUp(runs * run_bytes, kCacheLineBytes) + 1, kCacheLineBytes);
    } else if (PreferredStreams() == 1 && run_bytes > kCacheLineBytes) {
      Sweep(runs, stride, lines, kCacheLineBytes);
    } else {
      Sweep(lines, kCacheLineBytes, runs, stride);
    }
    per_tick_ = DivideUp(sweeps_left_ * sweep_lines_, std::max<int64_t>(ticks, 1));
  }

  bool done() const { return sweeps_left_ == 0; }

  [[gnu::always_inline]] void Tick() {
    int64_t owed = per_tick_;
    while (owed >= lines_left_) [[unlikely]] {
      if (done()) return;
      owed -= lines_left_;
      Take(lines_left_);
      next_ += jump_;
      if (--sweeps_left_ > 0) lines_left_ = sweep_lines_;
    }
    Take(owed);
  }

 private:
  // Sets the order: `sweeps` sweeps that start `spacing` bytes apart, each of `lines` cache lines
  // that are `step` bytes apart.
  void Sweep(int64_t sweeps, int64_t spacing, int64_t lines, int64_t step) {
    sweeps_left_ = sweeps;
    lines_left_ = sweep_lines_ = lines;
    step_ = step;
    jump_ = spacing - lines * step;
  }

  [[gnu::always_inline]] void Take(int64_t lines) {
    lines_left_ -= lines;
    const std::byte* next = next_;
    for (; lines > 0; --lines, next += step_) __builtin_prefetch(next, /*rw=*/0, /*locality=*/2);
    next_ = next;
  }

  const std::byte* next_ = nullptr;
  int64_t sweeps_left_ = 0;
  int64_t lines_left_ = 0;  // of this sweep
  int64_t sweep_lines_ = 0;
  int64_t step_ = 0;
  int64_t jump_ = 0;
  int64_t per_tick_ = 0;
};

}  // namespace halfpipe::simd
