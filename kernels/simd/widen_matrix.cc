#include "kernels/simd/widen_matrix.h"

#include <algorithm>
#include <cstdint>

#include "halfpipe/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/widen_matrix.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <typename T>
struct Copy {
  const T* from;
  int64_t row_stride;
  int64_t column_stride;
  int64_t rows;
  int64_t columns;
  float* to;
  int64_t pitch;
};

template <typename T>
void CopyElements(const Copy<T> copy) {
  const hn::CappedTag<float, 1> d1;
  for (int64_t column = 0; column < copy.columns; ++column) {
    const T* from = copy.from + column * copy.column_stride;
    for (int64_t row = 0; row < copy.rows; ++row) {
      hn::StoreU(Widen(d1, from + row * copy.row_stride), d1, copy.to + row * copy.pitch + column);
    }
  }
}

// Here and below, a last partial step moves back to overlap the one before it.
template <typename T, int64_t kLanes = kVectorLanes>
void CopyRows(const Copy<T> copy, Lookahead& shared) {
  if (copy.columns < kLanes) {
    if constexpr (kLanes > 4) return CopyRows<T, kLanes / 2>(copy, shared);
    return CopyElements(copy);
  }
  const hn::CappedTag<float, kLanes> d;
  Lookahead ahead = shared;
  const int64_t last = copy.columns - kLanes;
  int64_t owed = 0;
  for (int64_t row = 0; row < copy.rows; ++row) {
    const T* from = copy.from + row * copy.row_stride;
    float* to = copy.to + row * copy.pitch;
    HWY_UNROLL(2)
    for (int64_t i = 0; i < last; i += kLanes) hn::StoreU(Widen(d, from + i), d, to + i);
    hn::StoreU(Widen(d, from + last), d, to + last);
    for (owed += copy.columns; owed >= kElementsPerBeat; owed -= kElementsPerBeat) ahead.Beat();
  }
  shared = ahead;
}

#if HWY_TARGET != HWY_SCALAR
// Shuffles are cheap only within a 16-byte piece of a vector, which holds this many elements.
template <typename T>
constexpr int64_t kPiece = 16 / sizeof(T);

// Transposes the square that each piece of `count` vectors forms, by repeated perfect shuffles.
template <class D, int64_t kCount>
HWY_INLINE void TransposePieces(D d, hn::Vec<D> (&vectors)[kCount]) {
  HWY_UNROLL(3)
  for (int64_t done = 1; done < kCount; done *= 2) {
    hn::Vec<D> mixed[kCount];
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, vectors[i], vectors[i + kCount / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, vectors[i], vectors[i + kCount / 2]);
    }
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

// A vector of pieces that lie `stride` elements apart.
template <class D>
HWY_INLINE hn::Vec<D> LoadPieces(D d, const hn::TFromD<D>* first, int64_t stride) {
  constexpr int64_t kPieces = hn::MaxLanes(D()) / kPiece<hn::TFromD<D>>;
  if constexpr (kPieces <= 1) {
    return hn::Load(d, first);
  } else {
    const hn::Half<D> dh;
    return hn::Combine(d, LoadPieces(dh, first + kPieces / 2 * stride, stride),
                       LoadPieces(dh, first, stride));
  }
}

// kRows by kColumns. Each column is read with one load, because columns are often a power of
// two apart and then evict each other from L1. Pieces change places on their way through `staged`.
template <typename T, int64_t kRows, int64_t kColumns>
HWY_NOINLINE void TransposeBlock(const T* from, int64_t column_stride, float* to, int64_t pitch,
                                 Lookahead& ahead) {
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;
  constexpr int64_t kSide = kPiece<T>;
  const hn::CappedTag<Bits, kRows> d;
  HWY_ALIGN Bits staged[kColumns * kRows];
  for (int64_t column = 0; column < kColumns; column += kSide) {
    hn::Vec<decltype(d)> square[kSide];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i, from += column_stride) {
      square[i] = hn::LoadU(d, reinterpret_cast<const Bits*>(from));
    }
    TransposePieces<decltype(d), kSide>(d, square);
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i) hn::Store(square[i], d, staged + (column + i) * kRows);
  }
  const hn::CappedTag<float, kColumns> df;
  for (int64_t row = 0; row < kRows; row += kSide) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i, to += pitch) {
      HWY_UNROLL(2)
      for (int64_t column = 0; column < kColumns; column += hn::MaxLanes(df)) {
        const auto bits = LoadPieces(hn::Rebind<Bits, decltype(df)>(),
                                     staged + i * kRows + row + column, kSide * kRows);
        if constexpr (sizeof(T) == sizeof(float)) {
          hn::StoreU(hn::BitCast(df, bits), df, to + column);
        } else {
          hn::StoreU(Widen<T>(df, bits), df, to + column);
        }
      }
    }
    if ((row + kSide) * kColumns % kElementsPerBeat == 0 || row + kSide == kRows) {
      ahead.Beat();
    }
  }
}

template <typename T, int64_t kRows = kVectorLanes * sizeof(float) / sizeof(T),
          int64_t kColumns = std::max(kPiece<T>, kVectorLanes)>
void CopyColumns(const Copy<T> copy, Lookahead& ahead) {
  if constexpr (kRows > kPiece<T>) {
    if (copy.rows < kRows) return CopyColumns<T, kRows / 2, kColumns>(copy, ahead);
  }
  if constexpr (kColumns > kPiece<T>) {
    if (copy.columns < kColumns) return CopyColumns<T, kRows, kColumns / 2>(copy, ahead);
  }
  if (copy.rows < kRows || copy.columns < kColumns) return CopyElements(copy);
  for (int64_t next_column = 0; next_column < copy.columns; next_column += kColumns) {
    const int64_t column = std::min(next_column, copy.columns - kColumns);
    for (int64_t next_row = 0; next_row < copy.rows; next_row += kRows) {
      const int64_t row = std::min(next_row, copy.rows - kRows);
      TransposeBlock<T, kRows, kColumns>(copy.from + column * copy.column_stride + row,
                                         copy.column_stride, copy.to + row * copy.pitch + column,
                                         copy.pitch, ahead);
    }
  }
}
#endif

// NOLINTEND(modernize-avoid-c-arrays)

template <typename T>
void WidenAs(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
             Lookahead& ahead) {
  const Copy<T> copy{reinterpret_cast<const T*>(from.data),
                     from.row_stride,
                     from.column_stride,
                     rows,
                     columns,
                     to,
                     pitch};
  if (from.column_stride == 1) return CopyRows(copy, ahead);
#if HWY_TARGET != HWY_SCALAR
  if (from.row_stride == 1) return CopyColumns(copy, ahead);
#endif
  CopyElements(copy);
}

void WidenAny(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
              Lookahead& ahead) {
  if (from.dtype == DType::kF16) return WidenAs<Half>(from, rows, columns, to, pitch, ahead);
  if (from.dtype == DType::kBf16) return WidenAs<BFloat16>(from, rows, columns, to, pitch, ahead);
  WidenAs<float>(from, rows, columns, to, pitch, ahead);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(WidenAny);

void WidenMatrix(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
                 Lookahead& ahead) {
  HWY_DYNAMIC_DISPATCH(WidenAny)(from, rows, columns, to, pitch, ahead);
}

}  // namespace halfpipe::simd
#endif
