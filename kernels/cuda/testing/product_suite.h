// What the tests of Halfpipe's own product kernels share.
#pragma once

#include <array>

#include "kernels/cuda/driver/tuning.h"

namespace halfpipe::cuda {

inline constexpr std::array kTileKernels = {FastPath::kTiledProduct, FastPath::kLargeTiledProduct,
                                            FastPath::kWarpgroupProduct,
                                            FastPath::kWideWarpgroupProduct};

// With this tuning, a product that one of `kernels` can take goes to it, and any other to cuBLASLt.
constexpr Tuning OnlyProductKernels(FastPaths kernels) {
  FastPaths all = {FastPath::kFewRowProduct};
  for (const FastPath path : kTileKernels) all = all.With({path});
  return {.times_products = false, .switched_off = all.Without(kernels)};
}

}  // namespace halfpipe::cuda
