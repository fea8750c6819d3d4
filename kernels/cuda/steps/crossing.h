// Decides from a step's strides whether its threads should lie along another axis than the last.
#pragma once

#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

// Has no axis if the last one is best, or if the step may not use the fast path for another.
Crossing FindCrossing(const StepContext& context);

}  // namespace halfpipe::cuda
