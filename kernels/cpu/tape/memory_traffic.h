// How a tape program keeps the memory busy: with prefetches, and with stores that bypass the
// caches.
#pragma once

#include <span>

#include "kernels/compiler/plan/buffer.h"
#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// Whether stores to `buffer` should be non-temporal, because it would leave the caches before it is
// read. That saves reading in each line that is about to be overwritten.
bool BypassesCaches(const Buffer& buffer);

// Sets the program's `prefetches` and `effort`, once it has its operations.
void PlanTraffic(std::span<const Buffer> buffers, TapeProgram& program);

}  // namespace halfpipe::cpu
