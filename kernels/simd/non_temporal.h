// Non-temporal (streaming) stores. They bypass the caches, and so avoid reading in the cache lines
// that they are about to overwrite.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/simd/traffic.h"

namespace halfpipe::simd {

// As memcpy, but other threads may not see the bytes until this one calls
// FinishNonTemporalCopies().
void NonTemporalCopy(std::byte* to, const std::byte* from, int64_t bytes, CacheLines prefetch = {});
void FinishNonTemporalCopies();

}  // namespace halfpipe::simd
