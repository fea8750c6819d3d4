// Copies that rearrange elements of 1, 2, 4 or 8 bytes, and convert none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/simd/traffic.h"

namespace halfpipe::simd {

// A two-dimensional strided array. Strides count elements, and may be zero or negative.
struct Patch {
  std::byte* data;
  int64_t row_stride;
  int64_t column_stride;
};

// The two must not overlap.
void CopyPatch(Patch from, Patch to, int64_t rows, int64_t columns, int64_t element_bytes);

// Copies `bytes` bytes from each of `runs`, to rows that are `pitch` bytes apart. The stores
// can be non-temporal if `to`, `pitch` and `bytes` are all multiples of kLeastStreamedBytes.
inline constexpr int64_t kLeastStreamedBytes = 16;
void CopyRuns(std::span<const std::byte* const> runs, int64_t bytes, std::byte* to, int64_t pitch,
              const Traffic& traffic);

}  // namespace halfpipe::simd
