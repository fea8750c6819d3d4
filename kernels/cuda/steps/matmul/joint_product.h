// One product for the steps of several jobs that read the same weight. Their other operands are
// stacked into one matrix, and each step then runs its own tape on its share of the sums.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/steps/step_kernel.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe::cuda {

// One box of a step whose product reads a weight.
struct WeightProduct {
  const LaunchContext& launch;
  StepContext context;
  const ProductStep& product;
  const StepKernel& kernel;
  WeightRead::Side side;  // of the weight
  // These two are as for StepKernel::Enqueue().
  Shape shape;
  std::span<const View> views;
};

// The members have one stream, and their boxes all cover `weight`. After a failure, each can still
// be enqueued by itself, since no step reads what it writes.
absl::Status EnqueueJointProduct(std::span<const WeightProduct> members, const Lines& weight);

}  // namespace halfpipe::cuda
