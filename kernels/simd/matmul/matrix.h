// A view of a matrix of floats or bytes, in any layout.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "halfpipe/dtype.h"
#include "kernels/simd/matmul/prefetcher.h"
#include "kernels/tensor/interleaving.h"

namespace halfpipe::simd {

// Strides are in elements.
struct Matrix {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  // If set, the members above tell where the elements would be in row-major memory, and `data` must
  // not be read directly. WidenMatrix() and PairMatrix() find the elements.
  const InterleavedMemory* interleaved = nullptr;

  // The part that starts at this element.
  Matrix From(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return {data + offset * SizeOf(dtype), dtype, row_stride, column_stride, interleaved};
  }
  Matrix WithStrides(int64_t rows, int64_t columns) const {
    return {data, dtype, rows, columns, interleaved};
  }
  Matrix Transposed() const { return WithStrides(column_stride, row_stride); }

  // Prefetches the first `rows` and `columns` over `ticks` ticks. It does nothing unless one stride
  // is 1.
  Prefetcher PrefetcherFor(int64_t rows, int64_t columns, int64_t ticks) const {
    const int64_t bytes = SizeOf(dtype);
    if (rows == 0 || columns == 0) return {};
    if (interleaved != nullptr) return PrefetcherForGroups(rows, columns, ticks);
    if (column_stride == 1) return {data, rows, columns * bytes, row_stride * bytes, ticks};
    if (row_stride == 1) return {data, columns, rows * bytes, column_stride * bytes, ticks};
    return {};
  }
  Prefetcher PrefetcherForGroups(int64_t rows, int64_t columns, int64_t ticks) const;
};

// A matrix in interleaved memory whose columns are stretches of consecutive stored rows, as the
// columns of `w.T` are. Each group of them is an ordinary matrix with contiguous rows.
class GroupedColumns {
 public:
  // None if the first `rows` rows of `matrix` are not of that kind.
  static std::optional<GroupedColumns> Of(const Matrix& matrix, int64_t rows);

  // How many columns there are before the first whole group, and before the row-major ones.
  int64_t first_whole() const { return std::min(-first_row_ & (kGroup - 1), end()); }
  int64_t end() const { return std::max<int64_t>(memory_->layout.rows() - first_row_, 0); }
  // The ordinary matrix that starts at `column`. It reaches to the end of that column's group, or
  // from end() on, as far as needed.
  Matrix PlainAt(int64_t column) const;

  // Calls `visit(plain, column, count)` for ordinary matrices that cover `columns` columns.
  template <typename Visit>
  void ForEachPlain(int64_t columns, Visit visit) const {
    for (int64_t column = 0, count = 0; column < columns; column += count) {
      count = columns - column;
      if (column < end()) count = std::min(count, kGroup - (first_row_ + column) % kGroup);
      visit(PlainAt(column), column, count);
    }
  }

 private:
  static constexpr int64_t kGroup = Interleaving::kRows;

  GroupedColumns() = default;

  const InterleavedMemory* memory_ = nullptr;
  DType dtype_ = DType::kF32;
  // Of the matrix's first element, as stored.
  int64_t first_row_ = 0;
  int64_t first_column_ = 0;
};

inline Matrix MatrixOfFloats(const float* rows, int64_t pitch) {
  return {reinterpret_cast<const std::byte*>(rows), DType::kF32, pitch, 1};
}

}  // namespace halfpipe::simd
