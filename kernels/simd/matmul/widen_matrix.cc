#include "kernels/simd/matmul/widen_matrix.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "halfpipe/half.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/matmul/widen_matrix.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/column_block-inl.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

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
  // The inner loop runs along the smaller stride, unless it would have only a few iterations.
  constexpr int64_t kFew = 8;
  std::array steps = {std::array{copy.rows, copy.row_stride, copy.pitch},
                      std::array{copy.columns, copy.column_stride, int64_t{1}}};
  if (copy.columns < kFew ||
      (copy.rows >= kFew && std::abs(copy.row_stride) < std::abs(copy.column_stride))) {
    std::swap(steps[0], steps[1]);
  }
  const auto [lines, line_stride, line_pitch] = steps[0];
  const auto [count, stride, pitch] = steps[1];
  for (int64_t line = 0; line < lines; ++line) {
    const T* from = copy.from + line * line_stride;
    float* to = copy.to + line * line_pitch;
    HWY_UNROLL(4)
    for (int64_t i = 0; i < count; ++i)
      hn::StoreU(Widen(d1, from + i * stride), d1, to + i * pitch);
  }
}

// Here and below, a partial last vector is moved back to overlap the one before it, which avoids a
// scalar tail.
template <typename T, int64_t kLanes = kVectorLanes>
void CopyRows(const Copy<T> copy, Prefetcher& shared) {
  if (copy.columns < kLanes) {
    if constexpr (kLanes > 4) return CopyRows<T, kLanes / 2>(copy, shared);
    return CopyElements(copy);
  }
  const hn::CappedTag<float, kLanes> d;
  Prefetcher ahead = shared;
  const int64_t last = copy.columns - kLanes;
  int64_t owed = 0;
  for (int64_t row = 0; row < copy.rows; ++row) {
    const T* from = copy.from + row * copy.row_stride;
    float* to = copy.to + row * copy.pitch;
    HWY_UNROLL(2)
    for (int64_t i = 0; i < last; i += kLanes) hn::StoreU(Widen(d, from + i), d, to + i);
    hn::StoreU(Widen(d, from + last), d, to + last);
    for (owed += copy.columns; owed >= kElementsPerTick; owed -= kElementsPerTick) ahead.Tick();
  }
  shared = ahead;
}

#if HWY_TARGET != HWY_SCALAR
template <typename T, int64_t kRows, int64_t kColumns>
HWY_NOINLINE void TransposeBlock(const T* from, int64_t column_stride, float* to, int64_t pitch,
                                 Prefetcher& ahead) {
  constexpr int64_t kSide = kSubvector<T>;
  ColumnBlock<T, kRows, kColumns> block;
  block.Read(from, column_stride);
  const hn::CappedTag<float, kColumns> df;
  for (int64_t row = 0; row < kRows; row += kSide) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i, to += pitch) {
      HWY_UNROLL(2)
      for (int64_t column = 0; column < kColumns; column += hn::MaxLanes(df)) {
        hn::StoreU(block.Row(df, row, i, column), df, to + column);
      }
    }
    if ((row + kSide) * kColumns % kElementsPerTick == 0 || row + kSide == kRows) {
      ahead.Tick();
    }
  }
}

template <typename T, int64_t kRows = kVectorLanes * sizeof(float) / sizeof(T),
          int64_t kColumns = std::max(kSubvector<T>, kVectorLanes)>
void CopyColumns(const Copy<T> copy, Prefetcher& ahead) {
  if constexpr (kRows > kSubvector<T>) {
    if (copy.rows < kRows) return CopyColumns<T, kRows / 2, kColumns>(copy, ahead);
  }
  if constexpr (kColumns > kSubvector<T>) {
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

// A group of interleaved rows is one dense run, so it needs none of CopyRows()'s bookkeeping.
template <typename T>
void CopyGroup(const Copy<T> copy, Prefetcher& ahead) {
  constexpr int64_t kGroup = Interleaving::kRows;
  constexpr int64_t kRowsPerTick = kElementsPerTick / kGroup;
  const T* from = copy.from;
  float* to = copy.to;
  for (int64_t left = copy.rows; left > 0; left -= kRowsPerTick) {
    ahead.Tick();
    HWY_UNROLL(4)
    for (int64_t row = std::min(left, kRowsPerTick); row > 0; --row) {
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kGroup; i += kVectorLanes) {
        hn::StoreU(Widen(FloatTag(), from + i), FloatTag(), to + i);
      }
      from += kGroup;
      to += copy.pitch;
    }
  }
}

template <typename T>
void WidenAs(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
             Prefetcher& ahead) {
  const Copy<T> copy{reinterpret_cast<const T*>(from.data),
                     from.row_stride,
                     from.column_stride,
                     rows,
                     columns,
                     to,
                     pitch};
  if (from.column_stride == 1) {
    const bool is_group = columns == Interleaving::kRows && from.row_stride == columns;
    return is_group ? CopyGroup(copy, ahead) : CopyRows(copy, ahead);
  }
#if HWY_TARGET != HWY_SCALAR
  if (from.row_stride == 1) return CopyColumns(copy, ahead);
#endif
  CopyElements(copy);
}

void WidenAny(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
              Prefetcher& ahead) {
  VisitFactorType(from.dtype,
                  [&]<typename T>(T) { WidenAs<T>(from, rows, columns, to, pitch, ahead); });
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(WidenAny);

namespace {

void WidenInterleaved(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
                      Prefetcher& ahead) {
  if (const auto grouped = GroupedColumns::Of(from, rows)) {
    return grouped->ForEachPlain(columns, [&](const Matrix& plain, int64_t column, int64_t count) {
      WidenMatrix(plain, rows, count, to + column, pitch, ahead);
    });
  }
  if (const auto grouped = GroupedColumns::Of(from.Transposed(), columns)) {
    return grouped->ForEachPlain(rows, [&](const Matrix& plain, int64_t row, int64_t count) {
      WidenMatrix(plain.Transposed(), count, columns, to + row * pitch, pitch, ahead);
    });
  }
  constexpr int64_t kStaged = 256;
  alignas(kCacheLineBytes) std::array<std::byte, kStaged * sizeof(float)> staged;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kStaged) {
      const int64_t count = std::min(kStaged, columns - column);
      from.interleaved->Read(from.interleaved->IndexAt(from.From(row, column).data),
                             from.column_stride, count, staged.data());
      WidenMatrix({staged.data(), from.dtype, 0, 1}, 1, count, to + row * pitch + column, 0, ahead);
    }
  }
}

}  // namespace

void WidenMatrix(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
                 Prefetcher& ahead) {
  if (from.interleaved != nullptr) return WidenInterleaved(from, rows, columns, to, pitch, ahead);
  HWY_DYNAMIC_DISPATCH(WidenAny)(from, rows, columns, to, pitch, ahead);
}

}  // namespace halfpipe::simd
#endif
