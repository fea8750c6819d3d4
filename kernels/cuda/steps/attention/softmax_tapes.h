// The elementwise kernels of an online softmax, which takes a query's scores a chunk at a time.
//
// A summary of some keys is three f32 views: the highest score, the sum of the weights
// exp(score - highest), and the sum of the values under those weights. The first two have stride 0
// along the last axis. The highest score is at least the lowest finite float, so that -inf has the
// weight 0.
#pragma once

#include <array>
#include <optional>

#include "kernels/cuda/codegen/kernel_source.h"

namespace halfpipe::cuda {

// All but `weigh` take no constants. Each comment lists the kernel's views.
struct SoftmaxTapes {
  // They are made once, and never destroyed. Thread-safe.
  static const SoftmaxTapes& For(int rank, std::optional<DType> mask, bool causal);

  static std::array<Scalar, 3> ConstantsToWeigh(float scale);

  // Over [queries..., keys]: the dot products, the mask, each key's position, each query's last
  // key; and the results, which are the weights, the highest score and the sum of the weights.
  TapeKernel weigh;
  // Over [queries..., 1]: the highest score and the weight of one summary, those of another, and
  // those of both together.
  TapeKernel merge_weights;
  // Over [queries..., E]: the highest score and the values of one summary, those of another, and
  // the values of both together.
  TapeKernel merge_values;
  // Over [queries..., E]: a summary's weight and values, and their quotient. A weight of 0 leaves
  // the values as they are.
  TapeKernel normalize;
};

}  // namespace halfpipe::cuda
