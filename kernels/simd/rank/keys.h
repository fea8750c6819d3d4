// A key is a score and its column in one unsigned integer. Keys in ascending order are scores in
// the order of a top-k: NaN first, then from the highest down, with ties going to the lowest
// column. No two keys of a row are equal, so neither sorting nor selecting has to be stable.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace halfpipe::simd {

// Every narrow key is also the bits of a positive, normal double. So the minimum of two keys takes
// one instruction even with AVX2 or NEON, which have none for 64-bit integers.
using NarrowKey = uint64_t;
using WideKey = __uint128_t;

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

  // This and ScoreOf() have no branches, so that loops over them are vectorized.
  static constexpr Key KeyOf(Score score, int64_t column) {
    const uint64_t place = 2 * static_cast<uint64_t>(column);
    if constexpr (kIsFloat) {
      auto bits = std::bit_cast<uint32_t>(score);
      bits = (bits & ~kSignBit) > kInfinityBits ? kNanBits : bits;
      const uint32_t negative = -(bits >> 31);
      const uint32_t order = kSignBit - (((bits & ~kSignBit) ^ negative) - negative);
      return Join(order, place + static_cast<uint32_t>(bits == kSignBit));
    } else {
      return Join(score ^ std::numeric_limits<int64_t>::max(), place);
    }
  }

  static constexpr Score ScoreOf(Key key) {
    if constexpr (kIsFloat) {
      const uint32_t height = kSignBit - static_cast<uint32_t>(OrderOf(key));
      const uint32_t negative = -(height >> 31);
      const uint32_t sign = (negative | static_cast<uint32_t>(key)) << 31;
      return std::bit_cast<float>(sign | ((height ^ negative) - negative));
    } else {
      return OrderOf(key) ^ std::numeric_limits<int64_t>::max();
    }
  }

  // Follows the key of every element.
  static constexpr Key Last() { return KeyOf(kLowestScore<Score>, kMostColumns); }

 private:
  static constexpr uint32_t kSignBit = 0x80000000;
  static constexpr uint32_t kInfinityBits = 0x7f800000;
  static constexpr uint32_t kNanBits = 0x7fc00000;
};

using FloatKeys = KeyFormat<float, NarrowKey>;
// For rows that are longer than FloatKeys::kMostColumns.
using WideFloatKeys = KeyFormat<float, WideKey>;
using IntegerKeys = KeyFormat<int64_t, WideKey>;

}  // namespace halfpipe::simd
