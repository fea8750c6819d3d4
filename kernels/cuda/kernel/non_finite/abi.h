// What the host passes to the kernel of count.h.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

inline constexpr int kMostCountedAxes = 16;

struct NonFiniteCounts {
  int nans = 0;
  int infinities = 0;
};

struct NonFiniteArguments {
  Word counts = 0;  // the address of the NonFiniteCounts to add to
  Word origin = 0;  // the address of the element at index 0
  // The elements to look at, in row-major order: fewer than 2^31.
  Word begin = 0;
  Word end = 0;
  int element_bytes = 0;  // 2 or 4
  unsigned infinity = 0;  // as InfinityBits() gives it
  int rank = 0;
  Word sizes[kMostCountedAxes] = {};
  Word strides[kMostCountedAxes] = {};
};

}  // namespace halfpipe::kernel
