// A part of one operand of a batch, and the cheapest ways to give it to a microkernel as f32.
#pragma once

#include <cstdint>

#include "kernels/simd/matmul/matrix.h"
#include "kernels/simd/matmul/strided_product.h"

namespace halfpipe::cpu {

// Whether a microkernel can read the elements where they are.
inline bool IsPlainFloat(const simd::Matrix& matrix) {
  return matrix.dtype == DType::kF32 && matrix.interleaved == nullptr;
}

// The length of the vectors in which simd::MultiplyStrided() takes this many columns.
int64_t LanesFor(int64_t columns);

// `count` matrices of one size, `stride` elements apart.
struct Matrices {
  simd::Matrix first;
  int64_t count = 1;
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  // The floats that `room` needs below for this many elements. It is whole cache lines.
  static int64_t RoomFor(int64_t elements);

  // With any strides, in place or in `room`.
  simd::FloatMatrices AsFloats(float* room) const;
  // The same with contiguous rows, from the start of which a whole vector may be read.
  simd::FloatMatrices InRows(float* room) const;
  // Copies them to `room`, in rows `pitch` floats apart.
  simd::FloatMatrices Pack(float* room, int64_t pitch) const;

  simd::Prefetcher PrefetcherFor(int64_t ticks) const;

  // The number of elements from the first to the last, gaps included. It is huge if a stride is
  // negative.
  int64_t span() const;
};

}  // namespace halfpipe::cpu
