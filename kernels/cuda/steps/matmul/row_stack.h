// Gathers the rows of several products' operands into one dense matrix, in few launches.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {

// A rectangle of the stack, and where its elements come from.
struct StackPiece {
  DType dtype = DType::kF32;
  int64_t depth_begin = 0;
  int64_t depth_end = 0;
  int64_t row_begin = 0;
  int64_t row_end = 0;
  View source;  // over the piece's rows and its part of K
};

// The distance between the rows of a stack, which start at multiples of 16 bytes.
constexpr int64_t StackStride(int64_t depth) { return RoundUp(depth, kernel::kGroup); }

// The pieces cover `rows` x `depth` once, and are of `dtype` unless that is f32. They get sorted.
absl::StatusOr<ScratchArray> StackRows(const LaunchContext& launch, DType dtype, int64_t rows,
                                       int64_t depth, std::span<StackPiece> pieces);

}  // namespace halfpipe::cuda
