// Reductions over leading or middle axes, such as sum(x, axis=0), on the transposed step. The bits
// are those of a row-wise reduction.
#pragma once

#include <memory>

#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

bool RunsBetterColumnwise(const LoopNest& nest);
std::unique_ptr<Kernel> MakeColumnKernel(const StepContext& context);

}  // namespace halfpipe::cpu
