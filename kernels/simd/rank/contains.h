// Looks up keys in a key set, which kernels/ops/key_set.h describes.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/simd/traffic.h"

namespace halfpipe::simd {

// For each key, writes 1 to `found` if the set has it, and otherwise 0.
void Contains(std::span<const int64_t> set, std::span<const int64_t> keys, float* found,
              CacheLines prefetch);

}  // namespace halfpipe::simd
