// Pools a block of planes. Windows are separable: first each column of a window is combined from
// top to bottom, and then those results from left to right.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "halfpipe/dtype.h"
#include "kernels/base/arithmetic.h"
#include "kernels/ops/op.h"

namespace halfpipe::simd {

// The loops read and write whole vectors, so every array needs this many spare elements at its end.
inline constexpr int64_t kPoolSlack = 16;

// Output i combines those of the `size` inputs from i * stride - padding on that exist.
struct PoolAxis {
  int64_t inputs = 1;
  int64_t outputs = 1;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
};

struct PoolBlock {
  int64_t planes = 1;
  PoolAxis height;
  PoolAxis width;
  // Whether the lanes of a vector are neighbouring planes, and not neighbouring columns. The bits
  // of the result are the same.
  bool across_planes = false;

  int64_t input_floats() const { return planes * height.inputs * width.inputs; }
  int64_t output_floats() const { return planes * height.outputs * width.outputs; }
  // Between the rows of the scratch, which run along the lanes. A row of columns ends with room for
  // the padding.
  int64_t scratch_pitch() const {
    const int64_t end = (width.outputs - 1) * width.stride - width.padding + width.size;
    return RoundUp(across_planes ? planes : std::max(end, width.inputs + width.padding),
                   kPoolSlack);
  }
  int64_t scratch_floats() const {
    return scratch_pitch() * (across_planes ? height.outputs * (width.inputs + width.outputs)
                                            : planes * height.outputs + 1);
  }
};

// Floats of any type. Strides count elements, and the one along the lanes is 1.
struct PoolInput {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t plane_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// `op` is kMaximum or kAdd. `scratch` starts on a cache line. `out` gets dense planes, and may
// overlap the input. `upcoming` is memory to prefetch meanwhile.
void Pool(Op op, const PoolBlock& block, const PoolInput& input, float* scratch, float* out,
          std::span<const std::byte> upcoming);

}  // namespace halfpipe::simd
