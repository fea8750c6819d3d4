// How the index space of a tape's launch is spread over blocks and threads.
#pragma once

#include <cstdint>

#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/gpu.h"

namespace halfpipe::cuda {

struct Spread {
  kernel::Header header;  // without its addresses
  Grid grid;
  // The blocks that share one row of a reduction.
  int64_t parts = 1;
};

// The least n for which 2^n is at least `count`.
int ShiftToHold(int64_t count);

// The largest part of `shape` that one launch can take, as a limit for ForEachChunk().
Shape LaunchLimit(const TapeKernel& tape, const Shape& shape, const Tuning& tuning);

// `shape` is within its LaunchLimit().
Spread SpreadTape(const TapeKernel& tape, const Shape& shape, const Gpu& gpu);

}  // namespace halfpipe::cuda
