// Consecutive products that share one launch, as the queries, keys and values of a transformer do.
// Together they fill a GPU that one would leave half idle.
#pragma once

#include <memory>
#include <span>

#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

// A kernel for the first two or more of these consecutive steps of a stage, or null. They must have
// the same shape and tape, and none may need another's result. Their kernels must outlive it.
std::unique_ptr<StepKernel> MakeSiblingKernel(
    std::span<const Buffer> buffers, std::span<const std::shared_ptr<const StepKernel>> kernels);

}  // namespace halfpipe::cuda
