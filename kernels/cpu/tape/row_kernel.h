// Runs a tape once over the rows of its step.
#pragma once

#include <memory>

#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

// If the tape reduces, each block holds whole rows, so they must be short enough to stay in cache.
std::unique_ptr<Kernel> MakeRowKernel(const StepContext& context);

}  // namespace halfpipe::cpu
