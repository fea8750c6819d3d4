// Reads a block of a matrix by columns, and gives it back as f32 rows.
#if defined(HALFPIPE_SIMD_COLUMN_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_COLUMN_BLOCK_INL_H_
#undef HALFPIPE_SIMD_COLUMN_BLOCK_INL_H_
#else
#define HALFPIPE_SIMD_COLUMN_BLOCK_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "kernels/simd/widen-inl.h"

#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

// Shuffles are cheap only within a 16-byte subvector of a vector. This is the element count of one.
template <typename T>
inline constexpr int64_t kSubvector = 16 / sizeof(T);

// Transposes the square matrices that the corresponding subvectors of `kCount` vectors form, by
// repeated perfect shuffles.
template <class D, int64_t kCount>
HWY_INLINE void TransposeSubvectors(D d, hn::Vec<D> (&vectors)[kCount]) {
  HWY_UNROLL(4)
  for (int64_t done = 1; done < kCount; done *= 2) {
    hn::Vec<D> mixed[kCount];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, vectors[i], vectors[i + kCount / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, vectors[i], vectors[i + kCount / 2]);
    }
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

// A vector of subvectors that lie `stride` elements apart.
template <class D>
HWY_INLINE hn::Vec<D> LoadSubvectors(D d, const hn::TFromD<D>* first, int64_t stride) {
  constexpr int64_t kSubvectors = hn::MaxLanes(D()) / kSubvector<hn::TFromD<D>>;
  if constexpr (kSubvectors <= 1) {
    return hn::Load(d, first);
  } else {
    const hn::Half<D> dh;
    return hn::Combine(d, LoadSubvectors(dh, first + kSubvectors / 2 * stride, stride),
                       LoadSubvectors(dh, first, stride));
  }
}

// Transposes a block through a small staging array. Both sides must be multiples of kSubvector.
// Each column is read in one go, because columns are often a power of two apart and then evict each
// other from L1. Read() transposes each square of subvectors, and Row() gathers the subvectors of
// one row.
template <typename T, int64_t kRows, int64_t kColumns>
class ColumnBlock {
 public:
  static constexpr int64_t kSide = kSubvector<T>;

  HWY_INLINE void Read(const T* from, int64_t column_stride) {
    const hn::CappedTag<Bits, kRows> d;
    for (int64_t column = 0; column < kColumns; column += kSide, from += kSide * column_stride) {
      for (int64_t row = 0; row < kRows; row += hn::MaxLanes(d)) {
        hn::Vec<decltype(d)> square[kSide];
        const T* next = from + row;
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i, next += column_stride) {
          square[i] = hn::LoadU(d, reinterpret_cast<const Bits*>(next));
        }
        TransposeSubvectors<decltype(d), kSide>(d, square);
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i) {
          hn::Store(square[i], d, staged_ + (column + i) * kRows + row);
        }
      }
    }
  }

  // Row `first + i` from `column` on, where `first` is a multiple of kSide and `i` is below it.
  template <class DF>
  HWY_INLINE hn::Vec<DF> Row(DF df, int64_t first, int64_t i, int64_t column) const {
    const Bits* start = staged_ + (column / kSide * kSide + i) * kRows + first + column % kSide;
    [[maybe_unused]] const hn::Rebind<Bits, DF> d;
    if constexpr (sizeof(T) == 1) {
      static_assert(hn::MaxLanes(DF()) <= kSide);
      return Widen(df, reinterpret_cast<const T*>(start));
    } else if constexpr (sizeof(T) == sizeof(float)) {
      return hn::BitCast(df, LoadSubvectors(d, start, kSide * kRows));
    } else {
      return Widen<T>(df, LoadSubvectors(d, start, kSide * kRows));
    }
  }

 private:
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;

  HWY_ALIGN Bits staged_[kColumns * kRows];
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
