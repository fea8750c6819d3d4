// Each value becomes an integer key that is no wider than the row's range of values needs. If
// positions are wanted they go in the key's low bits, which also makes the sort stable. The loops
// here are left to the compiler's vectorizer.
#include "kernels/simd/rank/stable_sort.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/stable_sort.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/rank/counting-inl.h"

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
    if (rows_ == 1 && IsSorted()) return CopyAsItIs();
    Survey();
    if (!SortByCounting()) SortByKeys();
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

  // False if there is a NaN.
  bool IsSorted() const {
    constexpr int kAtOnce = 128;
    for (int first = 1; first < count_; first += kAtOnce) {
      const int end = std::min(first + kAtOnce, count_);
      Unsigned descents = 0;
      for (int i = first; i < end; ++i) descents |= values_[i - 1] <= values_[i] ? 0 : 1;
      if (descents != 0) return false;
    }
    return count_ > 1;
  }

  void CopyAsItIs() const {
    if (sorted_.values != nullptr) std::copy_n(values_, count_, sorted_.values);
    if (sorted_.positions == nullptr) return;
    int64_t* positions = sorted_.positions;
    const int64_t first = first_position_;
    for (int i = 0, count = count_; i < count; ++i) positions[i] = first + i;
  }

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

  void SortByKeys() {
    if (sorted_.positions != nullptr || value_bits_ > kNarrowKeyBits) {
      place_bits_ = static_cast<int>(std::bit_width<uint32_t>(count_ - 1));
    }
    if (value_bits_ + place_bits_ <= std::numeric_limits<SmallKey>::digits) {
      Decode(SortedKeys<SmallKey>());
    } else if (value_bits_ + place_bits_ <= kNarrowKeyBits) {
      Decode(SortedKeys<NarrowKey>());
    } else if constexpr (std::is_same_v<Value, int64_t>) {
      SortInTwoRounds();
    }
  }

  template <typename Key>
  Key* Encode() const {
    const Value* values = values_;
    Key* keys = reinterpret_cast<Key*>(scratch_);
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
  void Decode(const Key* keys) const {
    if (sorted_.positions != nullptr) DecodePositions(keys);
    Value* values = sorted_.values;
    if (values == nullptr) return;
    const Scale scale = scale_;
    const int place_bits = place_bits_;
    for (int i = 0, count = count_; i < count; ++i) {
      values[i] = scale.ValueOf(static_cast<Unsigned>((keys[i] ^ kTag<Key>) >> place_bits));
    }
  }

  template <typename Key>
  void DecodePositions(const Key* keys) const {
    int64_t* positions = sorted_.positions;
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
    auto* ties = reinterpret_cast<NarrowKey*>(scratch_ + SortScratchBytes(length_) / 2);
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

  // For a long row whose values are few or lie close together. Otherwise it returns false.
  bool SortByCounting() const {
    constexpr int64_t kShortestCounted = 2048;
    if (length_ < kShortestCounted) return false;
    const bool are_close = value_bits_ <= kMostCountedBits && (length_ >> value_bits_) >= 8;
    if (FewValues<Value> few;
        (!are_close || sorted_.positions == nullptr) && few.Find(values_, count_)) {
      if (sorted_.values != nullptr) few.WriteSorted(sorted_.values);
      if (sorted_.positions == nullptr) return true;
      auto* codes = reinterpret_cast<SmallKey*>(scratch_);
      few.Encode(values_, count_, codes);
      CodeCounts(codes, count_, few.size()).WritePositions(first_position_, sorted_.positions);
      return true;
    }
    if (!are_close) return false;
    CodeCounts counts(Encode<SmallKey>(), count_, 1 << value_bits_);
    for (int code = 0; sorted_.values != nullptr && code < 1 << value_bits_; ++code) {
      Fill(sorted_.values, counts.StartOf(code), counts.StartOf(code + 1), scale_.ValueOf(code));
    }
    if (sorted_.positions != nullptr) counts.WritePositions(first_position_, sorted_.positions);
    return true;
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
