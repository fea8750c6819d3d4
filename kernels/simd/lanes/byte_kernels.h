// SIMD loops that convert u8 and i8 without passing through i64 lanes.
#pragma once

#include "halfpipe/dtype.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::simd {

// From bytes `a` to i32 or a float type, which is exact, or from i32 to bytes, which wraps. Null
// for any other two types.
LaneKernel FindByteKernel(DType from, DType to);

}  // namespace halfpipe::simd
