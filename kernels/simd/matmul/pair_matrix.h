// Packs a block of a bf16 matrix into rows of pairs, for the dot instruction of AVX512-BF16.
//
// That instruction equals two f32 multiply-adds in sequence, the upper half's first, except that it
// flushes subnormals and may propagate a different NaN. Neither difference can show if each operand
// is zero, or has a magnitude of at least 2^-56 and is not NaN: every product, and so every sum, is
// then a multiple of 2^-126.
#pragma once

#include <cstdint>

#include "kernels/simd/matmul/prefetcher.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::simd {

enum class Pairing : uint8_t { kColumns, kRows };

inline bool CanPair(const Matrix& matrix) {
  return matrix.dtype == DType::kBf16 && (matrix.row_stride == 1 || matrix.column_stride == 1);
}

// Joins neighbouring columns or rows, the earlier in the upper half of a 32-bit word. Zeros pad an
// odd count, and the rest of each row's last vector. Returns false, leaving `to` undefined, if an
// element is outside the range above, and for interleaved memory unless it is read as `w.T` is,
// from the start of a group. `ahead` is ticked as in WidenMatrix(), counting words instead
// of elements.
bool PairMatrix(const Matrix& from, int64_t rows, int64_t columns, Pairing pairing, float* to,
                int64_t pitch, Prefetcher& ahead);

}  // namespace halfpipe::simd
