// The two formats in which operands are packed into 32-bit words: widened to f32, or as pairs of
// bf16. Both give the same result bits. PackA() and PackB() return false if the format cannot
// guarantee that for these elements.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/simd/matmul/pair_matrix.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

struct Widened {
  static constexpr int64_t kDepthPerWord = 1;

  static bool PackA(const simd::Matrix& a, int64_t rows, int64_t depth, float* to, int64_t pitch,
                    simd::Prefetcher& ahead) {
    simd::WidenMatrix(a, rows, depth, to, pitch, ahead);
    return true;
  }
  static bool PackB(const simd::Matrix& b, int64_t depth, int64_t columns, float* to, int64_t width,
                    simd::Prefetcher& ahead) {
    // Zero the padding columns. Their results are discarded, but stale subnormals there would slow
    // the multiply-adds.
    if (width > columns) std::fill_n(to, depth * width, 0.0F);
    simd::WidenMatrix(b, depth, columns, to, width, ahead);
    return true;
  }
};

struct Paired {
  static constexpr int64_t kDepthPerWord = 2;

  static bool PackA(const simd::Matrix& a, int64_t rows, int64_t depth, float* to, int64_t pitch,
                    simd::Prefetcher& ahead) {
    return simd::PairMatrix(a, rows, depth, simd::Pairing::kColumns, to, pitch, ahead);
  }
  static bool PackB(const simd::Matrix& b, int64_t depth, int64_t columns, float* to, int64_t width,
                    simd::Prefetcher& ahead) {
    return simd::PairMatrix(b, depth, columns, simd::Pairing::kRows, to, width, ahead);
  }
};

}  // namespace halfpipe::cpu
