// Copies planes of floats, of any type and layout, to f32.
#pragma once

#include <cstdint>

#include "kernels/simd/matmul/matrix.h"

namespace halfpipe::simd {

// Strides and pitches are in elements.
struct PlaneCopy {
  Matrix from;  // the first plane
  int64_t plane_stride = 0;
  int64_t planes = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  float* to = nullptr;
  int64_t plane_pitch = 0;
  int64_t row_pitch = 0;
};

// It writes nothing between the rows. It is SIMD if the columns are 1 or 2 apart, or the planes 1.
void WidenPlanes(PlaneCopy copy);

}  // namespace halfpipe::simd
