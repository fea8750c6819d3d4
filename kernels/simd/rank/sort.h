// Sorts keys in ascending order.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/rank/keys.h"

namespace halfpipe::simd {

// An array of `count` keys to sort must have room for this many. The rest are overwritten.
constexpr int64_t RoomToSort(int64_t count) { return RoundUp(count, 64); }

void SortKeys(NarrowKey* keys, int64_t count);
// Nearly as fast if the keys' scores lie close together, and otherwise several times slower.
void SortKeys(WideKey* keys, int64_t count);

// Merges two sorted runs into another array, which needs room to sort them.
void MergeKeys(std::span<const NarrowKey> a, std::span<const NarrowKey> b, NarrowKey* merged);
void MergeKeys(std::span<const WideKey> a, std::span<const WideKey> b, WideKey* merged);

}  // namespace halfpipe::simd
