// The microkernels on bf16 pairs, for CPUs and targets without the dot instruction of AVX512-BF16.
// They are slow, and lowering never picks them. They exist so that tests reach that path on every
// machine, and they flush subnormals as the instruction does.
#if defined(HALFPIPE_SIMD_PAIR_EMULATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_PAIR_EMULATION_INL_H_
#undef HALFPIPE_SIMD_PAIR_EMULATION_INL_H_
#else
#define HALFPIPE_SIMD_PAIR_EMULATION_INL_H_
#endif

#include <cfloat>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

HWY_INLINE Real FlushedToZero(Real x) {
  const Real size = FromBits(BitsOf(x) & 0x7fffffffU);
  return Select(size < FLT_MIN, FromBits(BitsOf(x) & 0x80000000U), x);
}

// Two multiply-adds in a row, of the words' upper halves and then of their lower ones.
HWY_INLINE Real EmulatedDot(Word a, Word b, Real sum) {
  const Real upper = MulAdd(FlushedToZero(FromBits(a & 0xffff0000U)),
                            FlushedToZero(FromBits(b & 0xffff0000U)), FlushedToZero(sum));
  return FlushedToZero(MulAdd(FlushedToZero(FromBits(a << 16)), FlushedToZero(FromBits(b << 16)),
                              FlushedToZero(upper)));
}

HWY_NOINLINE inline void EmulatePairs(const MicroProduct& product, int64_t rows, int64_t vectors) {
  const FloatTag d;
  const int64_t width = vectors * kVectorLanes;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; column += kVectorLanes) {
      const float* a = product.a + row * product.a_pitch;
      const float* b = static_cast<const float*>(product.b) + column;
      float* c = product.c + row * product.c_pitch + column;
      Real sum = product.starts_chain ? hn::Zero(d) : hn::LoadU(d, c);
      for (int64_t k = 0; k < product.depth; ++k) {
        sum = EmulatedDot(BitsOf(hn::Set(d, a[k])), BitsOf(hn::LoadU(d, b + k * width)), sum);
      }
      hn::StoreU(sum.lanes, d, c);
    }
  }
}

template <int kRows, int kVectors>
void MultiplyEmulatedPairs(const MicroProduct& product, Prefetcher& /*ahead*/) {
  EmulatePairs(product, kRows, kVectors);
}

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
