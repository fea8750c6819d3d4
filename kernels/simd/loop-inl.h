// The one loop behind every elementwise float kernel.
#if defined(HALFPIPE_SIMD_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_LOOP_INL_H_
#undef HALFPIPE_SIMD_LOOP_INL_H_
#else
#define HALFPIPE_SIMD_LOOP_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/traffic.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
// Loads 0 < count < Lanes(d) elements with two overlapping loads, which unlike masked loads are
// fast and stay in bounds on every target. The lanes come out permuted, and StoreFew undoes that.
template <class D>
HWY_INLINE hn::Vec<D> LoadFew(D d, const hn::TFromD<D>* from, int64_t count) {
  const hn::Half<D> dh;
  constexpr int64_t kHalf = hn::MaxLanes(hn::Half<D>());
  if constexpr (kHalf > 1) {
    if (count < kHalf) return hn::ZeroExtendVector(d, LoadFew(dh, from, count));
  }
  return hn::Combine(d, hn::LoadU(dh, from + count - kHalf), hn::LoadU(dh, from));
}

template <class D>
HWY_INLINE void StoreFew(hn::Vec<D> v, D /*d*/, hn::TFromD<D>* to, int64_t count) {
  const hn::Half<D> dh;
  constexpr int64_t kHalf = hn::MaxLanes(hn::Half<D>());
  if constexpr (kHalf > 1) {
    if (count < kHalf) return StoreFew(hn::LowerHalf(dh, v), dh, to, count);
    hn::StoreU(hn::UpperHalf(dh, v), dh, to + count - kHalf);
  }
  hn::StoreU(hn::LowerHalf(dh, v), dh, to);
}

// These two are not inlined, because they would make up most of the code of hundreds of kernels.
template <typename T>
HWY_NOINLINE FloatVector WidenFew(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    return LoadFew(FloatTag(), from, count);
  } else {
    const auto* bits = reinterpret_cast<const uint16_t*>(from);
    return Widen<T>(FloatTag(), LoadFew(BitsTag<FloatTag>(), bits, count));
  }
}

template <typename T>
HWY_NOINLINE void NarrowFew(FloatVector v, T* to, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    StoreFew(v, FloatTag(), to, count);
  } else {
    auto* bits = reinterpret_cast<uint16_t*>(to);
    StoreFew(Narrow<T>(FloatTag(), v), BitsTag<FloatTag>(), bits, count);
  }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // A kernel ends by jumping here, and GCC leaves this out of a function that takes a vector. With
  // the registers' upper halves in use, the SSE code that runs next is several times slower.
  _mm256_zeroupper();
#endif
}
#endif

// An operand is either an array, or a Real that is broadcast to all elements.
template <typename T>
HWY_INLINE Real VectorAt(const T* array, int64_t i) {
  return Widen(FloatTag(), array + i);
}
HWY_INLINE Real VectorAt(Real uniform, int64_t /*i*/) { return uniform; }

#if HWY_TARGET != HWY_SCALAR
template <typename T>
HWY_INLINE Real FewAt(const T* array, int64_t i, int64_t count) {
  return WidenFew(array + i, count);
}
HWY_INLINE Real FewAt(Real uniform, int64_t /*i*/, int64_t /*count*/) { return uniform; }
#endif

#if HWY_TARGET != HWY_SCALAR
HWY_INLINE Word LoadPairs(const BFloat16* from) {
  const hn::ScalableTag<uint16_t> d16;
  return hn::BitCast(WordTag(), hn::LoadU(d16, reinterpret_cast<const uint16_t*>(from)));
}

// Rounds x to bf16, ties to even, in the upper 16 bits of each lane. The lower 16 are garbage.
HWY_INLINE Word CarryIntoBf16(Real x) { return BitsOf(x) + 0x7fffU + ((BitsOf(x) >> 16) & 1U); }

// Computes two vectors' worth of bf16 results from bf16 operands. Splitting them into even and odd
// elements takes a shift and a mask, and no shuffle. Rounding needs no NaN check: a NaN result is
// an operand's or the hardware's default, and the low 16 bits of both are zero, so nothing carries.
template <auto kBody, typename... Operands>
HWY_INLINE void MapBf16Pairs(BFloat16* out, bool non_temporal, const Operands*... operands) {
  const hn::ScalableTag<uint16_t> d16;
  const Real even = kBody(FromBits(LoadPairs(operands) << 16)...);
  const Real odd = kBody(FromBits(LoadPairs(operands) & 0xffff0000U)...);
  const auto low = hn::BitCast(d16, (CarryIntoBf16(even) >> 16).lanes);
  const auto high = hn::BitCast(d16, CarryIntoBf16(odd).lanes);
  Put(hn::OddEven(high, low), d16, reinterpret_cast<uint16_t*>(out), non_temporal);
}
#endif

HWY_INLINE Real Same(Real x) { return x; }

template <auto kBody, typename Out, typename... Operands>
HWY_INLINE void MapPair(Out* out, int64_t i, bool non_temporal, Operands... operands) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<Out, BFloat16> &&
                (std::is_same_v<Operands, const BFloat16*> && ...)) {
    return MapBf16Pairs<kBody>(out + i, non_temporal, (operands + i)...);
  }
#endif
  const Real first = kBody(VectorAt(operands, i)...);
  const Real second = kBody(VectorAt(operands, i + kVectorLanes)...);
  NarrowPair(FloatTag(), first.lanes, second.lanes, out + i, non_temporal);
}

// out[i] = kBody(operands[i]...). The tail runs the same vector code, so it gets the same bits.
// `kCost` is as in op.h. A cheap body is bound by its branches, and so stops to prefetch less
// often.
template <auto kBody, int kCost = 1, typename Out, typename... Operands>
HWY_INLINE void MapVectors(Out* out, int64_t count, const Traffic& traffic, Operands... operands) {
  const FloatTag df;
  // Only with wide vectors is the body fast enough for loop overhead to matter.
  constexpr bool kUnrolls = kVectorLanes >= 8;
  constexpr int64_t kPerTick = !kUnrolls ? kVectorLanes : kCost < 4 ? 128 : 2 * kVectorLanes;
  const bool non_temporal = traffic.non_temporal;
  PacedPrefetch ahead(traffic.prefetch, count / kPerTick);
  int64_t i = 0;
  if constexpr (kUnrolls) {
    for (const int64_t paired = count & -(2 * kVectorLanes); i < paired;) {
      ahead.Tick();
      const int64_t end = std::min(i + kPerTick, paired);
      do {
        MapPair<kBody>(out, i, non_temporal, operands...);
        i += 2 * kVectorLanes;
      } while (kPerTick > 2 * kVectorLanes && i < end);
    }
  }
  for (; i + kVectorLanes <= count; i += kVectorLanes) {
    if constexpr (!kUnrolls) ahead.Tick();
    Narrow(df, kBody(VectorAt(operands, i)...).lanes, out + i, non_temporal);
  }
#if HWY_TARGET != HWY_SCALAR
  if (i < count) NarrowFew(kBody(FewAt(operands, i, count - i)...).lanes, out + i, count - i);
#endif
}

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
