// A microkernel that reads f32 operands wherever they are, loops over rows and over a batch itself,
// and rounds the sums in registers. So it stays fast when a product has little depth or few
// columns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "halfpipe/dtype.h"
#include "kernels/simd/matmul/prefetcher.h"

namespace halfpipe::simd {

// A batch of f32 matrices. Strides are in elements.
struct FloatMatrices {
  const float* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

// c = sums + a @ b for each of `count` products, in the same order of multiply-adds as a
// MicroProduct. The rows of `b` are contiguous, and at most Microkernels::max_vectors wide.
//
// A partial last vector is moved back to overlap the one before it. If the columns do not fill the
// shortest vector that covers them, a whole one is still read from each row of `b` and of `sums`.
// It is also written to each row of `c`, unless that would pass `c_end`. The rows are written in
// order, so they may be end to end.
struct StridedProduct {
  int64_t count = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  FloatMatrices a;
  FloatMatrices b;
  // Both have the rows of one product after those of another. Pitches are in bytes.
  const std::byte* sums = nullptr;  // f32, or null for zeros
  int64_t sums_pitch = 0;
  std::byte* c = nullptr;
  int64_t c_pitch = 0;
  const std::byte* c_end = nullptr;
  DType c_type = DType::kF32;
  // As in Traffic. Each row of `c` must then be whole cache lines.
  bool non_temporal = false;
};

// A vector has a power of two of lanes, from this many up to Microkernels::lanes.
inline constexpr int64_t kStridedLeastLanes = 4;

// One for each operand.
using Prefetchers = std::array<Prefetcher, 2>;

// MultiplyStrided() ticks each prefetcher at least once for this many rows and steps of depth.
inline constexpr int64_t kStridedRowsPerTick = 8;
inline constexpr int64_t kStridedDepthPerTick = 16;

void MultiplyStrided(const StridedProduct& product, Prefetchers& ahead);

}  // namespace halfpipe::simd
