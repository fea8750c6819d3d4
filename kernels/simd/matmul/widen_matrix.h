// Copies a block of a matrix, of any type and layout, to rows of f32.
#pragma once

#include <cstdint>

#include "kernels/simd/matmul/matrix.h"
#include "kernels/simd/matmul/prefetcher.h"

namespace halfpipe::simd {

// WidenMatrix() calls Prefetcher::Tick() about once in this many elements.
inline constexpr int64_t kElementsPerTick = 512;

// Writes to[row * pitch + column], and nothing else. It is SIMD if either stride is 1.
void WidenMatrix(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t pitch,
                 Prefetcher& ahead);

}  // namespace halfpipe::simd
