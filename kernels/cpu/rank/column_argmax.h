// The best element of each column of a matrix, as in argmax(x, axis=0). The step's rows are then
// strided in memory, so the tape runs on the transposed step, which reads contiguously. Each lane
// of a vector then belongs to a different row of the step.
#pragma once

#include <memory>

#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

// Null if the step is of another form, or would not gain.
std::unique_ptr<Kernel> MakeColumnArgmax(const StepContext& context, const TopKStep& top_k);

}  // namespace halfpipe::cpu
