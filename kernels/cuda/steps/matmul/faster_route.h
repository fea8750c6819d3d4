// Chooses between two ways to run a product by timing them.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/steps/fused_kernel.h"

namespace halfpipe::cuda {

// Queues one of two routes that write the same results. The first time that a GPU meets `kernel`
// with a class of shape, it runs both several times and waits for them. It then keeps to the
// faster, so a repeated call gives the same bits. In a class, the batch, M, N and K each vary by a
// factor of 2. While there is no memory to time both, `with_kernel` serves.
absl::Status EnqueueFasterRoute(const LaunchContext& launch, const FusedKernel& kernel,
                                const Shape& shape, int64_t depth,
                                absl::FunctionRef<absl::Status()> with_kernel,
                                absl::FunctionRef<absl::Status()> without_kernel);

}  // namespace halfpipe::cuda
