// What the host passes to the kernel of pool.h.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

// The rows of the result that one thread takes, so that it divides less often.
inline constexpr int kPoolRows = 4;

// The height or the width. Window i starts at input `start + i * stride`, which may be outside.
struct PoolAxis {
  Word inputs;
  Word input_stride;  // in elements
  Word start;
  int size;
  int stride;
};

struct PoolArguments {
  Word input;  // the address of the first plane
  Word image_stride;
  Word channel_stride;
  PoolAxis height;
  PoolAxis width;
};

}  // namespace halfpipe::kernel
