// Sorts rows that fit in cache: in ascending order, stably, with -0 equal to 0 and NaN last.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/simd/rank/sort.h"

namespace halfpipe::simd {

inline constexpr int64_t kLongestSortedRow = 1 << 16;

// Dense arrays for the results, of which either may be null. Every NaN gets the same bits.
template <typename Value>
struct Sorted {
  Value* values = nullptr;
  int64_t* positions = nullptr;
};

// The scratch that a sort needs, whatever its number of rows.
constexpr int64_t SortScratchBytes(int64_t length) {
  constexpr int64_t kLeastKeys = kShortRowsAtOnce * kLongestShortRow;
  return 2 * RoomToSort<SmallKey>(length < kLeastKeys ? kLeastKeys : length) *
         int64_t{sizeof(NarrowKey)};
}

// For float, int32_t and int64_t. `values` is dense, and overlaps no result. A row's positions
// count from `first_position`.
template <typename Value>
void SortStably(const Value* values, int64_t rows, int64_t length, int64_t first_position,
                Sorted<Value> sorted, std::byte* scratch);

}  // namespace halfpipe::simd
