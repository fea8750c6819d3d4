// How much of a product fits the vector registers of the target.
#if defined(HALFPIPE_SIMD_REGISTERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_REGISTERS_INL_H_
#undef HALFPIPE_SIMD_REGISTERS_INL_H_
#else
#define HALFPIPE_SIMD_REGISTERS_INL_H_
#endif

#include "hwy/highway.h"

namespace halfpipe::simd::HWY_NAMESPACE {

inline constexpr int kRegisters = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

// With 6 rows, a width of V vectors takes 6 * V accumulators, V registers for `b` and one for `a`:
// 15 of 16 registers for two vectors, and 29 of 32 for four.
inline constexpr int kMaxVectors = (kRegisters - 1) / 7;

}  // namespace halfpipe::simd::HWY_NAMESPACE

#endif
