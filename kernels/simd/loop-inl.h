// The one loop behind every elementwise float kernel.
#if defined(HALFPIPE_SIMD_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_LOOP_INL_H_
#undef HALFPIPE_SIMD_LOOP_INL_H_
#else
#define HALFPIPE_SIMD_LOOP_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
// Covers 0 < count < Lanes(d) elements with two overlapping loads, which unlike masked ones are
// fast and safe on every target. The lanes come in an order that only StoreFew undoes.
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

// These two stay out of line, or they would be most of the code of hundreds of kernels.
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
}
#endif

// An operand is an array, or a Real that stands for all elements.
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

// out[i] = kBody(operands[i]...). The tail runs the same vector code, so it gets the same bits.
template <auto kBody, typename Out, typename... Operands>
HWY_INLINE void MapVectors(Out* out, int64_t count, Operands... operands) {
  const FloatTag df;
  int64_t i = 0;
  // Only wide vectors are so fast that the loop's own instructions count.
  if constexpr (kVectorLanes >= 8) {
    for (; i + 2 * kVectorLanes <= count; i += 2 * kVectorLanes) {
      const Real first = kBody(VectorAt(operands, i)...);
      const Real second = kBody(VectorAt(operands, i + kVectorLanes)...);
      NarrowPair(df, first.lanes, second.lanes, out + i);
    }
  }
  for (; i + kVectorLanes <= count; i += kVectorLanes) {
    Narrow(df, kBody(VectorAt(operands, i)...).lanes, out + i);
  }
#if HWY_TARGET != HWY_SCALAR
  if (i < count) NarrowFew(kBody(FewAt(operands, i, count - i)...).lanes, out + i, count - i);
#endif
}

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
