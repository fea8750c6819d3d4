// Attention in one launch, on tensor cores. The kernel is in kernel/attention/attention.h.
#pragma once

#include <memory>

#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

// Returns null unless the kernel can take the step. Queries, keys and values must have one 16-bit
// type, and rows of up to 256 features that consist of aligned, contiguous chunks of 16 bytes.
std::unique_ptr<StepKernel> MakeFlashAttention(const StepContext& context,
                                               const AttentionStep& step);

}  // namespace halfpipe::cuda
