// A bitonic sorting network, which has no branch that depends on the data. Each stage compares key
// i with key i ^ mask, for one mask, and puts the lower first. Highway's vqsort does less work on
// millions of keys, but takes 0.4 us to start, and takes up to twice as long on a thousand.
#include "kernels/simd/rank/sort.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/sort.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using KeyTag = hn::ScalableTag<NarrowKey>;
using DoubleTag = hn::ScalableTag<double>;
using Keys = hn::Vec<DoubleTag>;

constexpr int64_t kLanes = hn::MaxLanes(KeyTag());
// A block is as many keys as are sorted in registers.
constexpr int64_t kBlock = 8 * kLanes;
constexpr int64_t kSmallBlock = 2 * kLanes;
static_assert(RoomToSort(1) % kBlock == 0);

HWY_INLINE Keys LoadKeys(const NarrowKey* from) {
  return hn::BitCast(DoubleTag(), hn::LoadU(KeyTag(), from));
}
HWY_INLINE void StoreKeys(Keys keys, NarrowKey* to) {
  hn::StoreU(hn::BitCast(KeyTag(), keys), KeyTag(), to);
}

// Lane i of the result is lane i ^ kMask of `v`.
template <int64_t kMask, class V>
HWY_INLINE V Partners(V v) {
  [[maybe_unused]] const hn::DFromV<V> d;
  if constexpr (kMask == 1) return Reverse2(d, v);
  if constexpr (kMask == 2) return SwapAdjacentBlocks(v);
  if constexpr (kMask == 3) return Reverse4(d, v);
  if constexpr (kMask == 4) return ConcatLowerUpper(d, v, v);
  if constexpr (kMask == 7) return Reverse8(d, v);
  return v;
}

// A stage whose pairs lie within a vector.
template <int64_t kMask, class V>
HWY_INLINE V ExchangeLanes(V v) {
  const V low = hn::Min(v, Partners<kMask>(v));
  const V high = hn::Max(v, Partners<kMask>(v));
  if constexpr (kMask < 2) {
    return OddEven(high, low);
  } else if constexpr (kMask < 4) {
    return OddEvenBlocks(high, low);
  } else {
    return ConcatUpperLower(hn::DFromV<V>(), high, low);
  }
}

// A stage whose pairs lie in two vectors. If the mask reverses the lanes of `high`, they stay
// reversed: the later stages sort a bitonic sequence in either direction.
template <int64_t kMask>
HWY_INLINE void ExchangeVectors(Keys& low, Keys& high) {
  const Keys partners = Partners<kMask % kLanes>(high);
  high = hn::Max(low, partners);
  low = hn::Min(low, partners);
}

template <int64_t kCount>
struct Block {
  static constexpr int64_t kVectors = kCount / kLanes;

  HWY_INLINE explicit Block(const NarrowKey* from) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kVectors; ++i) vectors[i] = LoadKeys(from + i * kLanes);
  }
  HWY_INLINE void Store(NarrowKey* to) const {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kVectors; ++i) StoreKeys(vectors[i], to + i * kLanes);
  }

  template <int64_t kMask>
  HWY_INLINE void Exchange() {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kVectors; ++i) {
      if constexpr (kMask < kLanes) {
        vectors[i] = ExchangeLanes<kMask>(vectors[i]);
      } else if (const int64_t partner = i ^ (kMask / kLanes); i < partner) {
        ExchangeVectors<kMask>(vectors[i], vectors[partner]);
      }
    }
  }

  // Sorts each run of kRun keys, if it is bitonic.
  template <int64_t kRun = kCount>
  HWY_INLINE Block& Merge() {
    if constexpr (kRun > 1) {
      Exchange<kRun / 2>();
      Merge<kRun / 2>();
    }
    return *this;
  }

  // Sorts each run of kRun keys.
  template <int64_t kRun = kCount>
  HWY_INLINE Block& Sort() {
    if constexpr (kRun > 1) {
      Sort<kRun / 2>();
      Exchange<kRun - 1>();
      Merge<kRun / 2>();
    }
    return *this;
  }

  Keys vectors[kVectors];  // NOLINT(modernize-avoid-c-arrays): a template drops the alignment.
};

// Exchanges the `count` keys from `high` on with their partners, which start at `low`, and which
// run backwards from there with a kStep of -1.
template <int64_t kStep>
HWY_INLINE void ExchangeRuns(NarrowKey* low, NarrowKey* high, int64_t count) {
  HWY_UNROLL(4)
  for (int64_t i = 0; i < count; i += kLanes) {
    Keys first = LoadKeys(low + kStep * i);
    Keys second = LoadKeys(high + i);
    ExchangeVectors < kStep<0 ? kLanes - 1 : 0>(first, second);
    StoreKeys(first, low + kStep * i);
    StoreKeys(second, high + i);
  }
}

// These two take whole blocks. They act as if infinite keys made up a power of two, and skip the
// comparisons with those. Recursion keeps most of the stages in L1.
void MergeBlocks(NarrowKey* keys, int64_t count) {
  if (count == kBlock) return Block<kBlock>(keys).Merge().Store(keys);
  const int64_t half = std::bit_floor<uint64_t>(count - 1);
  ExchangeRuns<1>(keys, keys + half, count - half);
  MergeBlocks(keys, half);
  MergeBlocks(keys + half, count - half);
}

void SortBlocks(NarrowKey* keys, int64_t count) {
  if (count == kBlock) return Block<kBlock>(keys).Sort().Store(keys);
  const int64_t half = std::bit_floor<uint64_t>(count - 1);
  SortBlocks(keys, half);
  SortBlocks(keys + half, count - half);
  ExchangeRuns<-1>(keys + half - kLanes, keys + half, count - half);
  MergeBlocks(keys, half);
  MergeBlocks(keys + half, count - half);
}

// Fills up to a multiple of `unit` with keys that sort last, and returns the new count.
HWY_INLINE int64_t Pad(NarrowKey* keys, int64_t count, int64_t unit) {
  std::fill(keys + count, keys + RoundUp(count, unit),
            std::bit_cast<NarrowKey>(std::numeric_limits<double>::infinity()));
  return RoundUp(count, unit);
}

void SortNarrow(NarrowKey* keys, int64_t count) {
  if (count > kSmallBlock) return SortBlocks(keys, Pad(keys, count, kBlock));
  Pad(keys, count, kSmallBlock);
  Block<kSmallBlock>(keys).Sort().Store(keys);
}

// The keys fall, and then rise.
void SortValley(NarrowKey* keys, int64_t count) { MergeBlocks(keys, Pad(keys, count, kBlock)); }

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(SortNarrow);
HWY_EXPORT(SortValley);

void SortKeys(NarrowKey* keys, int64_t count) {
  if (count > 1) HWY_DYNAMIC_DISPATCH(SortNarrow)(keys, count);
}

// Most integers are small, so the keys usually fit 61 bits once the lowest order is subtracted.
// They are then sorted as narrow keys, in the first half of their own memory.
void SortKeys(WideKey* keys, int64_t count) {
  constexpr int kUsableBits = 61;
  constexpr NarrowKey kExponent = NarrowKey{1} << 62;  // makes each a normal double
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
  if (std::bit_width(highest - lowest) + place_bits > kUsableBits) {
    return std::sort(keys, keys + count);
  }

  auto* narrow = reinterpret_cast<NarrowKey*>(keys);
  for (int64_t i = 0; i < count; ++i) {
    const NarrowKey key =
        kExponent | (Format::OrderOf(keys[i]) - lowest) << place_bits | Format::PlaceOf(keys[i]);
    std::memcpy(narrow + i, &key, sizeof(key));
  }
  SortKeys(narrow, count);
  for (int64_t i = count - 1; i >= 0; --i) {
    NarrowKey key = 0;
    std::memcpy(&key, narrow + i, sizeof(key));
    keys[i] = Format::Join(((key ^ kExponent) >> place_bits) + lowest,
                           key & ((NarrowKey{1} << place_bits) - 1));
  }
}

void MergeKeys(std::span<const NarrowKey> a, std::span<const NarrowKey> b, NarrowKey* merged) {
  const int64_t count = std::ranges::copy(b, std::ranges::reverse_copy(a, merged).out).out - merged;
  if (count > 1) HWY_DYNAMIC_DISPATCH(SortValley)(merged, count);
}

void MergeKeys(std::span<const WideKey> a, std::span<const WideKey> b, WideKey* merged) {
  std::ranges::merge(a, b, merged);
}

}  // namespace halfpipe::simd
#endif
