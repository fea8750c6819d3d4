// Queues all that one step does in one box.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// `views` has one for each of the step's accesses, with the box's first element at index 0.
absl::Status QueueStep(const LaunchContext& launch, const Plan& plan, const Step& step,
                       const LoweredStep& lowered, const Shape& shape,
                       const std::vector<View>& views);

}  // namespace halfpipe::cuda
