// Performance traits that differ between CPU vendors. None changes the bits of any result.
#pragma once

#include <cstdint>

namespace halfpipe::simd {

// How many sequential memory streams a core needs to reach its full bandwidth: one on AMD, and
// about 16 on Intel.
int64_t PreferredStreams();
// Overrides PreferredStreams(), to test another vendor's path. 0 restores it.
void SetPreferredStreamsForTest(int64_t streams);

// The least size of a result that is faster to write around the caches, if nothing reads it soon.
int64_t NonTemporalBytes();

// Whether the CPU has the dot instruction of AVX512-BF16.
bool HasBf16Dot();
// Whether the CPU has that instruction, and it is faster than two multiply-adds.
bool PairsAreQuicker();

// Whether a multiply-add that meets a subnormal takes a microcode assist.
bool SubnormalsAreSlow();

}  // namespace halfpipe::simd
