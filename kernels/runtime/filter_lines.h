// The weights of a convolution as the operand of a product.
#pragma once

#include <cstdint>

#include "kernels/compiler/plan/steps/sliding.h"

namespace halfpipe {

// Whether the elements of each filter are consecutive in memory, in the order of summation.
inline bool HasContiguousFilters(const ConvStep& conv) {
  int64_t covered = 1;
  for (const int index : {2, 1, 0}) {
    const BufferAxis axis = conv.weights.axes[index];
    if (axis.size > 1 && axis.stride != covered) return false;
    covered *= axis.size;
  }
  return true;
}

}  // namespace halfpipe
