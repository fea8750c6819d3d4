// The best element of each column of a matrix, as in argmax(x, axis=0), on the transposed step.
#pragma once

#include <memory>

#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

// Null if the step is of another form, or would not gain.
std::unique_ptr<Kernel> MakeColumnArgmax(const StepContext& context, const TopKStep& top_k);

}  // namespace halfpipe::cpu
