// The innermost loops of a convolution: a product of filters and windows, in which a table of
// offsets stands in for the unfolded matrix of windows.
#pragma once

#include <cstddef>
#include <cstdint>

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
  // Each row needs room for whole vectors.
  float* sums = nullptr;
  int64_t pitch = 0;
  bool starts_chain = true;  // if not, the sums continue from those in memory
};

// Memory to prefetch into L2: `bytes` for each group of filters, `pitch` bytes apart.
struct NextFilters {
  const std::byte* data = nullptr;
  int64_t pitch = 0;
  int64_t bytes = 0;
};

// Each lane has a filter, and `sums` has a row for each window. Window i starts at
// `patch + starts[i]`.
void SumAcrossFilters(const WindowProduct& product, const int32_t* starts, NextFilters next);

// Each lane has a window, and `sums` has a row for each filter, from number `first_filter` on.
// Window i starts at `patch + i`. Windows past the last are read too, to fill a vector.
void SumAcrossWindows(const WindowProduct& product, int64_t first_filter);

}  // namespace halfpipe::simd
