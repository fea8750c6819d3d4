// The innermost loops of a convolution: a product of filters and windows, in which a table of
// offsets stands in for the unfolded matrix of windows.
#pragma once

#include <cstdint>

#include "kernels/simd/conv/prefetch_queue.h"

namespace halfpipe::simd {

// Each sum is one chain of multiply-adds in the order of the depth, as in a MicroProduct. So both
// functions below give the same bits, however the work is cut.
struct WindowProduct {
  // Element k of a window is `taps[k]` floats after the window's start.
  const float* patch = nullptr;
  const int32_t* taps = nullptr;
  int64_t depth = 0;
  int64_t window_count = 0;
  // Whole groups of interleaved filters (see interleaving.h), `group_pitch` floats apart.
  const float* filters = nullptr;
  int64_t group_pitch = 0;
  int64_t filter_count = 0;
  // Only for SumAcrossFilters(), to skip some of a filter: the offset of element k in its group.
  const int32_t* filter_taps = nullptr;
  // Each row needs room for whole vectors.
  float* sums = nullptr;
  int64_t pitch = 0;
  bool starts_chain = true;  // if not, the sums continue from those in memory
  // A sum that underflows to -0 becomes 0, as it might by adding a tap that is skipped elsewhere.
  bool clears_zero_sign = false;
};

struct WindowPlace {
  int32_t start = 0;  // in the patch
  int32_t row = 0;    // of the sums
};

// Each lane has a filter, and `sums` has a row for each window.
void SumAcrossFilters(const WindowProduct& product, const WindowPlace* windows,
                      PrefetchQueue& ahead);

// Copies those sums to a row for each filter. It moves whole vectors, so both sides need room for
// multiples of 16 rows and columns, on cache lines.
void TransposeSums(const WindowProduct& product, int64_t windows, float* to, int64_t pitch);

// Each lane has a window, and `sums` has a row for each filter, from number `first_filter` on.
// Window i starts at `patch + i`. Windows past the last are read too, to fill a vector.
void SumAcrossWindows(const WindowProduct& product, int64_t first_filter, PrefetchQueue& ahead);

// Rows of `window_count` square windows. A window's rows are `pitch` apart, and so are these.
struct WindowStack {
  static constexpr int64_t kLeastRows = 4;

  int64_t rows = 0;
  int64_t pitch = 0;
  int64_t window_side = 0;

  bool is_supported() const {
    return rows >= kLeastRows && (window_side == 3 || window_side == 5 || window_side == 7);
  }
};

// As SumAcrossWindows() for each row of the stack, and for one filter over one channel, as in a
// depthwise layer. That is bound by its loads, which the rows then share. The rows of sums are end
// to end.
void SumStackedWindows(const WindowProduct& product, int64_t filter, const WindowStack& stack,
                       PrefetchQueue& ahead);

}  // namespace halfpipe::simd
