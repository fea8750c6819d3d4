// What a step that holds a product needs, whether it stores the sums or ranks them.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/steps/matmul/multiplier.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {

// The work of the product together with its epilogue, `tape`.
Work WorkOfProduct(const StepContext& context, const ProductStep& product, const StepTape& tape);

// Calls `enqueue` with false, and again with true if cuBLASLt had no algorithm for that. The flag
// is for a Multiplier. Starting over is safe, since no step reads what it writes.
absl::Status TryThenConservatively(absl::FunctionRef<absl::Status(bool conservative)> enqueue);

// The same, with a Multiplier for one box of the step.
absl::Status WithMultiplier(const LaunchContext& launch, const StepContext& context,
                            const ProductStep& product, const Shape& shape,
                            std::span<const View> views,
                            absl::FunctionRef<absl::Status(const Multiplier&)> enqueue);

// One chunk's sums, in f32.
absl::StatusOr<ScratchArray> SumsOf(const LaunchContext& launch, const Multiplier& multiplier,
                                    const Box& chunk);

}  // namespace halfpipe::cuda
