// Pools a block of f32 planes that is in cache. Windows are separable: first each column of a
// window is combined from top to bottom, and then those results from left to right.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/base/arithmetic.h"
#include "kernels/ops/op.h"

namespace halfpipe::simd {

// The loops read and write whole vectors, so every array needs this many spare floats at its end.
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

  int64_t input_floats() const { return planes * height.inputs * width.inputs; }
  int64_t output_floats() const { return planes * height.outputs * width.outputs; }
  // The scratch has a row for each row of the result, and one more. Each ends with room for the
  // padding.
  int64_t scratch_pitch() const {
    const int64_t end = (width.outputs - 1) * width.stride - width.padding + width.size;
    return RoundUp(std::max(end, width.inputs + width.padding), kPoolSlack);
  }
  int64_t scratch_floats() const { return (planes * height.outputs + 1) * scratch_pitch(); }
};

// `op` is kMaximum or kAdd. `in` and `out` are dense, and may be the same array. `scratch` starts
// on a cache line. `upcoming` is memory to prefetch meanwhile.
void Pool(Op op, const PoolBlock& block, const float* in, float* scratch, float* out,
          std::span<const std::byte> upcoming);

}  // namespace halfpipe::simd
