// Where makes of CPU differ in what is quick. No answer changes the bits of any result.
#pragma once

#include <cstdint>

namespace halfpipe::simd {

// How many long runs a core should pass through side by side, to get the most from memory.
int64_t PreferredStreams();
// Stands in for another make, until it is called with 0.
void SetPreferredStreamsForTest(int64_t runs);

// Whether the CPU has the dot instruction of AVX512-BF16.
bool HasBf16Dot();
// Whether it has that, and it is quicker than two multiply-adds.
bool PairsAreQuicker();

}  // namespace halfpipe::simd
