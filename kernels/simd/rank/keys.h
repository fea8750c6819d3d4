// A key is a value and its column in one unsigned integer. Keys of a KeyFormat, ascending, are in
// the order of a top-k: NaN first, then from the highest down, with ties going to the lowest
// column. No two keys of a row are equal, so neither sorting nor selecting has to be stable.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace halfpipe::simd {

using SmallKey = uint32_t;
// Every narrow key is also the bits of a positive, normal double. So the minimum of two keys takes
// one instruction even with AVX2 or NEON, which have none for 64-bit integers.
using NarrowKey = uint64_t;
using WideKey = __uint128_t;

// Any integer of this many bits is a narrow key, once it has the tag.
inline constexpr int kNarrowKeyBits = 61;
inline constexpr NarrowKey kNarrowKeyTag = NarrowKey{1} << 62;

// An integer with the order of the values, in which -0 equals 0 and every NaN is the greatest.
// These have no branches, so that loops over them are vectorized.
template <typename Value>
constexpr auto OrdinalOf(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    constexpr int32_t kInfinityBits = 0x7f800000;
    constexpr int32_t kNanBits = 0x7fc00000;
    const auto bits = std::bit_cast<int32_t>(value);
    const int32_t magnitude = bits & std::numeric_limits<int32_t>::max();
    const int32_t negative = bits >> 31;
    return magnitude > kInfinityBits ? kNanBits : (magnitude ^ negative) - negative;
  } else {
    return value;
  }
}

template <typename Value>
constexpr Value FromOrdinal(decltype(OrdinalOf(Value())) ordinal) {
  if constexpr (std::is_same_v<Value, float>) {
    const auto negative = static_cast<uint32_t>(ordinal >> 31);
    return std::bit_cast<float>(negative << 31 | ((ordinal ^ negative) - negative));
  } else {
    return ordinal;
  }
}

template <typename Score>
inline constexpr Score kLowestScore =
    std::numeric_limits<Score>::has_infinity ? -std::numeric_limits<Score>::infinity()
                                             : std::numeric_limits<Score>::lowest();

// A key's high bits are the score's "order", which is lower for a better score. Its low bits are
// the "place": twice the column, plus 1 for -0, which ties with +0 but must keep its sign.
template <typename ScoreType, typename KeyType>
struct KeyFormat {
  using Score = ScoreType;
  using Key = KeyType;

  static constexpr bool kIsFloat = std::is_same_v<Score, float>;
  static constexpr int kPlaceBits = std::is_same_v<Key, NarrowKey> ? 31 : 64;
  static constexpr int64_t kMostColumns = (uint64_t{1} << (kPlaceBits - 1)) - 1;

  static constexpr Key Join(uint64_t order, uint64_t place) {
    return Key{order} << kPlaceBits | place;
  }
  static constexpr uint64_t OrderOf(Key key) { return key >> kPlaceBits; }
  static constexpr uint64_t PlaceOf(Key key) { return key & ((Key{1} << kPlaceBits) - 1); }
  static constexpr int64_t ColumnOf(Key key) { return PlaceOf(key) / 2; }

  static constexpr Key KeyOf(Score score, int64_t column) {
    const uint64_t place = 2 * static_cast<uint64_t>(column);
    if constexpr (kIsFloat) {
      const bool is_negative_zero = std::bit_cast<uint32_t>(score) == kSignBit;
      return Join(kSignBit - OrdinalOf(score), place + static_cast<uint32_t>(is_negative_zero));
    } else {
      return Join(score ^ std::numeric_limits<int64_t>::max(), place);
    }
  }

  static constexpr Score ScoreOf(Key key) {
    if constexpr (kIsFloat) {
      const auto ordinal = static_cast<int32_t>(kSignBit - static_cast<uint32_t>(OrderOf(key)));
      return std::bit_cast<float>(std::bit_cast<uint32_t>(FromOrdinal<float>(ordinal)) |
                                  static_cast<uint32_t>(key) << 31);
    } else {
      return OrderOf(key) ^ std::numeric_limits<int64_t>::max();
    }
  }

  // Follows the key of every element.
  static constexpr Key Last() { return KeyOf(kLowestScore<Score>, kMostColumns); }

 private:
  static constexpr uint32_t kSignBit = 0x80000000;
};

using FloatKeys = KeyFormat<float, NarrowKey>;
// For rows that are longer than FloatKeys::kMostColumns.
using WideFloatKeys = KeyFormat<float, WideKey>;
using IntegerKeys = KeyFormat<int64_t, WideKey>;

}  // namespace halfpipe::simd
