// The simplest kernels that show what the hardware allows, on the widest vectors that it has.
#pragma once

#include <cstdint>
#include <span>

namespace halfpipe::bench {

// Arrays hold a multiple of this many floats, and start on a cache line.
inline constexpr int64_t kGranule = 1024;

// Multiplies and adds in registers. Returns how many floating-point operations that was.
int64_t MultiplyAdd(int64_t rounds);

// Reads `values` as `streams` equal runs side by side, which must be 1, 2, 4, 8 or 16.
float Sum(std::span<const float> values, int streams, bool prefetch);

void Add(std::span<const float> a, std::span<const float> b, std::span<float> sum,
         bool bypass_cache, bool prefetch);

}  // namespace halfpipe::bench
