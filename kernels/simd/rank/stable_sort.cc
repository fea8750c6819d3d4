// Each value becomes an integer key that is no wider than the row's range of values needs. If
// positions are wanted they go in the key's low bits, which also makes the sort stable. The loops
// here are left to the compiler's vectorizer.
#include "kernels/simd/rank/stable_sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/stable_sort.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// Sorts one row, or enough short ones to fill L1. An element's "place" is its index in all of them.
template <typename Value>
class RowSort {
 public:
  RowSort(const Value* values, int64_t rows, int64_t length, int64_t first_position,
          Sorted<Value> sorted, std::byte* scratch)
      : values_(values),
        rows_(rows),
        length_(length),
        count_(static_cast<int>(rows * length)),
        first_position_(first_position),
        sorted_(sorted),
        scratch_(scratch) {}

  void Run() {
    Survey();
    if (sorted_.positions != nullptr || value_bits_ > kNarrowKeyBits) {
      place_bits_ = static_cast<int>(std::bit_width<uint32_t>(count_ - 1));
    }
    if (SuitsCounting()) {
      SortByCounting();
    } else if (value_bits_ + place_bits_ <= std::numeric_limits<SmallKey>::digits) {
      Decode(SortedKeys<SmallKey>());
    } else if (value_bits_ + place_bits_ <= kNarrowKeyBits) {
      Decode(SortedKeys<NarrowKey>());
    } else if constexpr (std::is_same_v<Value, int64_t>) {
      SortInTwoRounds();
    }
    if (has_negative_zero_ && sorted_.values != nullptr) RestoreZeros();
  }

 private:
  using Ordinal = decltype(OrdinalOf(Value()));
  using Unsigned = std::make_unsigned_t<Ordinal>;

  template <typename Key>
  static constexpr Key kTag = std::is_same_v<Key, NarrowKey> ? static_cast<Key>(kNarrowKeyTag) : 0;

  // Maps values to the integers from 0, in the same order. Ordinals of 16-bit floats, and of small
  // whole floats, end in many zero bits, which it drops.
  struct Scale {
    HWY_INLINE Unsigned CodeOf(Value value) const { return (OrdinalOf(value) - lowest) >> shift; }
    HWY_INLINE Value ValueOf(Unsigned code) const {
      return FromOrdinal<Value>(static_cast<Ordinal>(lowest + (code << shift)));
    }

    Unsigned lowest = 0;
    int shift = 0;
  };

  void Survey() {
    Ordinal lowest = std::numeric_limits<Ordinal>::max();
    Ordinal highest = std::numeric_limits<Ordinal>::min();
    Unsigned used_bits = 0;
    Unsigned least_bits = ~Unsigned{0};  // 0 once there is a -0
    for (int i = 0; i < count_; ++i) {
      const Ordinal ordinal = OrdinalOf(values_[i]);
      lowest = ordinal < lowest ? ordinal : lowest;
      highest = ordinal > highest ? ordinal : highest;
      used_bits |= ordinal;
      if constexpr (std::is_same_v<Value, float>) {
        const Unsigned bits = std::bit_cast<Unsigned>(values_[i]) ^ std::bit_cast<Unsigned>(-0.0F);
        least_bits = bits < least_bits ? bits : least_bits;
      }
    }
    scale_ = {static_cast<Unsigned>(lowest), used_bits == 0 ? 0 : std::countr_zero(used_bits)};
    value_bits_ = static_cast<int>(std::bit_width((highest - scale_.lowest) >> scale_.shift));
    has_negative_zero_ = least_bits == 0;
  }

  template <typename Key>
  Key* Encode() const {
    const Value* HWY_RESTRICT values = values_;
    Key* HWY_RESTRICT keys = reinterpret_cast<Key*>(scratch_);
    const Scale scale = scale_;
    const int place_bits = place_bits_;
    const int mask = (1 << place_bits) - 1;
    for (int i = 0, count = count_; i < count; ++i) {
      keys[i] = kTag<Key> | static_cast<Key>(scale.CodeOf(values[i])) << place_bits |
                static_cast<uint32_t>(i & mask);
    }
    return keys;
  }

  template <typename Key>
  Key* SortedKeys() const {
    Key* keys = Encode<Key>();
    rows_ == 1 ? SortKeys(keys, length_) : SortShortRows(keys, rows_, length_);
    return keys;
  }

  template <typename Key>
  void Decode(const Key* HWY_RESTRICT keys) const {
    if (sorted_.positions != nullptr) DecodePositions(keys);
    Value* HWY_RESTRICT values = sorted_.values;
    if (values == nullptr) return;
    const Scale scale = scale_;
    const int place_bits = place_bits_;
    for (int i = 0, count = count_; i < count; ++i) {
      values[i] = scale.ValueOf(static_cast<Unsigned>((keys[i] ^ kTag<Key>) >> place_bits));
    }
  }

  template <typename Key>
  void DecodePositions(const Key* HWY_RESTRICT keys) const {
    int64_t* HWY_RESTRICT positions = sorted_.positions;
    const int64_t first = first_position_;
    const auto length = static_cast<int>(length_);
    const int mask = (1 << place_bits_) - 1;
    // Vectors have no integer division, and places are small enough for this one to be exact.
    const float reciprocal = 1.0F / static_cast<float>(length);
    for (int i = 0, count = count_; i < count; ++i) {
      const auto row = static_cast<int>((static_cast<float>(i) + 0.5F) * reciprocal);
      positions[i] = first + ((static_cast<int>(keys[i]) & mask) - row * length);
    }
  }

  // For integers too far apart to share a key with their places. The first round leaves out their
  // lowest bits, and the second sorts by those wherever the others tie.
  void SortInTwoRounds() {
    const Scale exact = scale_;
    const int dropped_bits = value_bits_ + place_bits_ - kNarrowKeyBits;
    scale_.shift += dropped_bits;
    auto* keys = SortedKeys<NarrowKey>();
    const NarrowKey mask = (NarrowKey{1} << place_bits_) - 1;
    NarrowKey* ties = keys + SortScratchBytes(length_) / 2 / sizeof(NarrowKey);
    for (NarrowKey* row = keys; row < keys + count_; row += length_) {
      for (int64_t begin = 0, end = 1; end < length_; begin = end++) {
        while (end < length_ && (row[begin] ^ row[end]) <= mask) ++end;
        if (end == begin + 1) continue;
        for (int64_t i = begin; i < end; ++i) {
          const NarrowKey place = row[i] & mask;
          const NarrowKey low = exact.CodeOf(values_[place]) % (NarrowKey{1} << dropped_bits);
          ties[i - begin] = kNarrowKeyTag | low << place_bits_ | place;
        }
        SortKeys(ties, end - begin);
        std::copy_n(ties, end - begin, row + begin);
      }
    }
    if (sorted_.positions != nullptr) DecodePositions(keys);
    if (sorted_.values == nullptr) return;
    for (int i = 0; i < count_; ++i) sorted_.values[i] = values_[keys[i] & mask];
  }

  // A counting sort takes the same time for each element of any row, but has no use for vectors.
  static constexpr int kMostCountedBits = 11;
  bool SuitsCounting() const {
    constexpr int64_t kShortestCounted = 2048;
    return value_bits_ > 0 && value_bits_ <= kMostCountedBits &&
           length_ >= std::max(kShortestCounted, int64_t{8} << value_bits_);
  }

  // Each quarter of the row has its own counters, so that equal neighbours do not wait for each
  // other's increments.
  void SortByCounting() {
    constexpr int kParts = 4;
    place_bits_ = 0;
    const SmallKey* codes = Encode<SmallKey>();
    const int part_length = count_ / kParts;
    const auto for_each_place = [&, count = count_](auto visit) {
      for (int i = 0; i < part_length; ++i) {
        HWY_UNROLL(4)
        for (int part = 0; part < kParts; ++part) visit(part, part * part_length + i);
      }
      for (int place = kParts * part_length; place < count; ++place) visit(kParts - 1, place);
    };
    std::array<std::array<int, kParts>, 1 << kMostCountedBits> counters;
    std::fill_n(counters.begin(), 1 << value_bits_, std::array<int, kParts>{});
    for_each_place([&](int part, int place) { ++counters[codes[place]][part]; });

    for (int code = 0, end = 0; code < 1 << value_bits_; ++code) {
      const int begin = end;
      for (int& counter : counters[code]) end += std::exchange(counter, end);
      if (sorted_.values == nullptr) continue;
      std::fill(sorted_.values + begin, sorted_.values + end, scale_.ValueOf(code));
    }
    if (sorted_.positions == nullptr) return;
    for_each_place(
        [&, positions = sorted_.positions, first = first_position_](int part, int place) {
          positions[counters[codes[place]][part]++] = first + place;
        });
  }

  // Keys make every zero positive, so the zeros are copied from the input, in their order.
  void RestoreZeros() const {
    for (int64_t first = 0; first < count_; first += length_) {
      const Value* row = values_ + first;
      int below = 0;
      int zeros = 0;
      for (int64_t i = 0; i < length_; ++i) {
        below += row[i] < 0 ? 1 : 0;
        zeros += row[i] == 0 ? 1 : 0;
      }
      // Any other value is overwritten by the next zero, which saves a branch.
      Value* zero = sorted_.values + first + below;
      for (const Value* end = zero + zeros; zero < end; ++row) {
        *zero = *row;
        zero += OrdinalOf(*row) == 0 ? 1 : 0;
      }
    }
  }

  const Value* const values_;
  const int64_t rows_;
  const int64_t length_;
  const int count_;
  const int64_t first_position_;
  const Sorted<Value> sorted_;
  std::byte* const scratch_;
  Scale scale_;
  int value_bits_ = 0;
  int place_bits_ = 0;
  bool has_negative_zero_ = false;
};

template <typename Value>
void SortRows(const Value* values, int64_t rows, int64_t length, int64_t first_position,
              Sorted<Value> sorted, std::byte* scratch) {
  const int64_t together =
      length <= kLongestShortRow ? DivideUp(kLongestShortRow / 2, length) * kShortRowsAtOnce : 1;
  for (int64_t row = 0; row < rows; row += together) {
    const auto from_row = [&](auto* array) { return array ? array + row * length : nullptr; };
    RowSort<Value>(from_row(values), std::min(together, rows - row), length, first_position,
                   {from_row(sorted.values), from_row(sorted.positions)}, scratch)
        .Run();
  }
}

auto AllStableSorts() {
  return std::tuple(&SortRows<float>, &SortRows<int32_t>, &SortRows<int64_t>);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(AllStableSorts);

template <typename Value>
void SortStably(const Value* values, int64_t rows, int64_t length, int64_t first_position,
                Sorted<Value> sorted, std::byte* scratch) {
  std::get<decltype(&SortStably<Value>)>(HWY_DYNAMIC_DISPATCH(AllStableSorts)())(
      values, rows, length, first_position, sorted, scratch);
}

template void SortStably(const float*, int64_t, int64_t, int64_t, Sorted<float>, std::byte*);
template void SortStably(const int32_t*, int64_t, int64_t, int64_t, Sorted<int32_t>, std::byte*);
template void SortStably(const int64_t*, int64_t, int64_t, int64_t, Sorted<int64_t>, std::byte*);

}  // namespace halfpipe::simd
#endif
