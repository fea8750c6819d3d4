// Runs a kernel's grid on the host, with a fiber for each thread of a block.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/testing/host_thread.h"

namespace halfpipe::cuda::fake {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

// Returns what the kernel did wrong, or null. `memory` is in order of address. Not thread-safe.
const char* RunGrid(const kernel::HostKernel& kernel, const void* parameter, int64_t blocks,
                    std::span<const Range> memory);

}  // namespace halfpipe::cuda::fake
