#include "kernels/simd/processor.h"

namespace halfpipe::simd {
namespace {

#ifdef __x86_64__
bool IsAmd() { return __builtin_cpu_is("amd"); }
#else
bool IsAmd() { return false; }
#endif

int64_t preferred_streams_for_test = 0;

}  // namespace

// Measured on Zen 5 and Ice Lake. Each is about a quarter slower with the other's number.
int64_t PreferredStreams() {
  if (preferred_streams_for_test > 0) return preferred_streams_for_test;
  return IsAmd() ? 1 : 16;
}

void SetPreferredStreamsForTest(int64_t streams) { preferred_streams_for_test = streams; }

// A core of an Intel server writes to memory faster than to its L3, so anything beyond L2 counts.
// AMD's L3 is several times faster than memory, and is worth using while it also holds the inputs.
int64_t NonTemporalBytes() { return IsAmd() ? 12 << 20 : 3 << 20; }

bool HasBf16Dot() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Zen 5 issues the dot instruction at the same rate as a multiply-add. It has not been measured on
// Intel cores.
bool PairsAreQuicker() { return IsAmd() && HasBf16Dot(); }

bool SubnormalsAreSlow() { return !IsAmd(); }

}  // namespace halfpipe::simd
