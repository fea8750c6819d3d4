// One call of cuBLASLt, in its column-major terms.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// cuBLASLt's kernels map batches and tiles to grid dimensions that are limited to 65,535.
inline constexpr int64_t kMostGemmBatches = 65535;
inline constexpr int64_t kLongestGemmSide = int64_t{1} << 20;

// How a matrix lies in memory: column by column, or if transposed row by row.
struct MatrixLayout {
  bool transposed = false;
  int64_t leading = 1;
};

// These return nullopt if cuBLASLt cannot address a matrix with these strides.
std::optional<MatrixLayout> ColumnMajorLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                              int64_t column_stride);
std::optional<MatrixLayout> AnyLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                      int64_t column_stride);

// d[m, n] = a[m, k] * b[k, n] for each batch, summed in f32. `a` and `b` share a type, and `d`,
// which is not transposed, has that type or f32.
struct Gemm {
  struct Matrix {
    Word address = 0;
    DType dtype = DType::kF32;
    MatrixLayout layout;
    int64_t batch_stride = 0;
  };

  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int64_t batches = 1;
  Matrix a;
  Matrix b;
  Matrix d;
  bool add_to_d = false;
};

// Whether the batches of a Gemm may share an operand, through a batch stride of 0.
bool CanBroadcastBatches(const Gpu& gpu);

// UNIMPLEMENTED if cuBLASLt has no algorithm that sums in f32, avoids TF32, and has no known fault.
absl::Status LaunchGemm(const LaunchContext& launch, const Gemm& gemm);

}  // namespace halfpipe::cuda
