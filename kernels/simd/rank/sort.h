// Sorts keys in ascending order.
#pragma once

#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/rank/across_lanes.h"
#include "kernels/simd/rank/keys.h"

namespace halfpipe::simd {

// An array of `count` keys to sort must have room for this many. The rest are overwritten.
template <typename Key = NarrowKey>
constexpr int64_t RoomToSort(int64_t count) {
  constexpr int64_t kHalfBlock = sizeof(Key) == sizeof(SmallKey) ? 128 : 64;
  return RoundUp(count, count <= kHalfBlock ? kHalfBlock : 2 * kHalfBlock);
}

void SortKeys(SmallKey* keys, int64_t count);
void SortKeys(NarrowKey* keys, int64_t count);
// Nearly as fast if the keys' scores lie close together, and otherwise several times slower.
void SortKeys(WideKey* keys, int64_t count);

// Sorts each of `rows` consecutive rows of up to kLongestShortRow keys, one in each lane. The array
// must have room for a multiple of kShortRowsAtOnce rows, of which the rest are overwritten.
inline constexpr int64_t kShortRowsAtOnce = 16;
void SortShortRows(SmallKey* keys, int64_t rows, int64_t length);
void SortShortRows(NarrowKey* keys, int64_t rows, int64_t length);

}  // namespace halfpipe::simd
