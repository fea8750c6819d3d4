// Copies a block of a float matrix, of any type and layout, to rows of f32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halfpipe/dtype.h"
#include "kernels/simd/matmul/prefetcher.h"

namespace halfpipe::simd {

// Strides are in elements.
struct Matrix {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  // The part that starts at this element.
  Matrix From(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return {data + offset * SizeOf(dtype), dtype, row_stride, column_stride};
  }
  Matrix Transposed() const { return {data, dtype, column_stride, row_stride}; }

  // Prefetches the first `rows` and `columns` over `ticks` ticks. It does nothing unless one stride
  // is 1.
  Prefetcher PrefetcherFor(int64_t rows, int64_t columns, int64_t ticks) const {
    const int64_t bytes = SizeOf(dtype);
    if (rows == 0 || columns == 0) return {};
    if (column_stride == 1) return {data, rows, columns * bytes, row_stride * bytes, ticks};
    if (row_stride == 1) return {data, columns, rows * bytes, column_stride * bytes, ticks};
    return {};
  }
};

inline Matrix MatrixOfFloats(const float* rows, int64_t pitch) {
  return {reinterpret_cast<const std::byte*>(rows), DType::kF32, pitch, 1};
}

// WidenMatrix() calls Prefetcher::Tick() about once in this many elements.
inline constexpr int64_t kElementsPerTick = 512;

// Writes to[row * pitch + column], and nothing else. It is SIMD if either stride is 1.
void WidenMatrix(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
                 Prefetcher& ahead);

}  // namespace halfpipe::simd
