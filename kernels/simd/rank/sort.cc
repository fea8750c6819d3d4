// Highway's vqsort does less work on millions of keys, but takes 0.4 us to start, and takes over
// twice as long on a thousand.
#include "kernels/simd/rank/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/sort.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/rank/network-inl.h"
#include "kernels/simd/rank/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// Calls `move` for each subvector of columns. The last may overlap the one before it.
template <typename Key, typename Move>
HWY_INLINE void ForEachSubvector(int64_t length, Move move) {
  const int64_t last = length - Transposer<Key>::kSubvector;
  for (int64_t column = 0; column < last; column += Transposer<Key>::kSubvector) move(column);
  move(last);
}

template <typename Key>
void SortAcrossLanes(Key* keys, int64_t rows, int64_t length) {
  using Lanes = Network<Key, /*kAcrossLanes=*/true>;
  constexpr int64_t kLanes = Lanes::kLanes;
  static_assert(kShortRowsAtOnce % kLanes == 0 && kLongestShortRow % Lanes::kBlock == 0);
  HWY_ALIGN std::array<Key, kLongestShortRow * kLanes> columns;
  for (const Key* end = keys + rows * length; keys < end; keys += kLanes * length) {
    if constexpr (kLanes > 1) {
      if (length >= Transposer<Key>::kSubvector) {
        ForEachSubvector<Key>(length, [&](int64_t column) HWY_ATTR {
          Transposer<Key>::FromRows(keys + column, length, &columns[column * kLanes]);
        });
        Lanes::Sort(columns.data(), length * kLanes);
        ForEachSubvector<Key>(length, [&](int64_t column) HWY_ATTR {
          Transposer<Key>::ToRows(&columns[column * kLanes], keys + column, length);
        });
        continue;
      }
    }
    for (int64_t column = 0; column < length; ++column) {
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) columns[column * kLanes + i] = keys[i * length + column];
    }
    Lanes::Sort(columns.data(), length * kLanes);
    for (int64_t column = 0; column < length; ++column) {
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) keys[i * length + column] = columns[column * kLanes + i];
    }
  }
}

template <typename Key>
void SortArray(Key* keys, int64_t count) {
  using Array = Network<Key, /*kAcrossLanes=*/false>;
  static_assert(RoomToSort<Key>(1) % (8 * Array::kLanes) == 0);
  static_assert(RoomToSort<Key>(8 * Array::kLanes + 1) % (Array::kBlock * Array::kLanes) == 0);
  if (count > 1) Array::Sort(keys, count);
}

void SortSmall(SmallKey* keys, int64_t count) { SortArray(keys, count); }
void SortNarrow(NarrowKey* keys, int64_t count) { SortArray(keys, count); }
void SortSmallRows(SmallKey* keys, int64_t rows, int64_t length) {
  SortAcrossLanes(keys, rows, length);
}
void SortNarrowRows(NarrowKey* keys, int64_t rows, int64_t length) {
  SortAcrossLanes(keys, rows, length);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(SortSmall);
HWY_EXPORT(SortNarrow);
HWY_EXPORT(SortSmallRows);
HWY_EXPORT(SortNarrowRows);

void SortKeys(SmallKey* keys, int64_t count) { HWY_DYNAMIC_DISPATCH(SortSmall)(keys, count); }
void SortKeys(NarrowKey* keys, int64_t count) { HWY_DYNAMIC_DISPATCH(SortNarrow)(keys, count); }

// Most integers are small, so the keys usually fit 61 bits once the lowest order is subtracted.
// They are then sorted as narrow keys, in the first half of their own memory.
void SortKeys(WideKey* keys, int64_t count) {
  using Format = IntegerKeys;
  uint64_t lowest = std::numeric_limits<uint64_t>::max();
  uint64_t highest = 0;
  uint64_t places = 0;
  for (int64_t i = 0; i < count; ++i) {
    lowest = std::min(lowest, Format::OrderOf(keys[i]));
    highest = std::max(highest, Format::OrderOf(keys[i]));
    places |= Format::PlaceOf(keys[i]);
  }
  const auto place_bits = static_cast<int>(std::bit_width(places));
  if (std::bit_width(highest - lowest) + place_bits > kNarrowKeyBits) {
    return std::sort(keys, keys + count);
  }

  auto* narrow = reinterpret_cast<NarrowKey*>(keys);
  for (int64_t i = 0; i < count; ++i) {
    const NarrowKey key = kNarrowKeyTag | (Format::OrderOf(keys[i]) - lowest) << place_bits |
                          Format::PlaceOf(keys[i]);
    std::memcpy(narrow + i, &key, sizeof(key));
  }
  SortKeys(narrow, count);
  for (int64_t i = count - 1; i >= 0; --i) {
    NarrowKey key = 0;
    std::memcpy(&key, narrow + i, sizeof(key));
    keys[i] = Format::Join(((key ^ kNarrowKeyTag) >> place_bits) + lowest,
                           key & ((NarrowKey{1} << place_bits) - 1));
  }
}

void SortShortRows(SmallKey* keys, int64_t rows, int64_t length) {
  HWY_DYNAMIC_DISPATCH(SortSmallRows)(keys, rows, length);
}

void SortShortRows(NarrowKey* keys, int64_t rows, int64_t length) {
  HWY_DYNAMIC_DISPATCH(SortNarrowRows)(keys, rows, length);
}

}  // namespace halfpipe::simd
#endif
