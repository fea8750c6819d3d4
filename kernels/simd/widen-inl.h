// Moves f32 vectors to and from 16-bit floats. Widening is exact. Narrowing rounds to nearest with
// ties to even, and keeps subnormals, infinities and NaN, which Highway's own conversions do not.
//
// Include it after hwy/foreach_target.h. In namespace halfpipe::simd::HWY_NAMESPACE, for any f32
// tag `df` and its `Rebind<uint16_t, DF>` vector type `Bits`:
//
//   Vec<DF> Widen(df, const T* from)         T is Half, BFloat16, float, uint8_t or int8_t; reads
//                                            Lanes(df) of them
//   void    Narrow(df, Vec<DF> v, T* to)     T is Half, BFloat16 or float; writes Lanes(df) of them
//   Vec<DF> Widen<T>(df, Bits bits)          T is Half or BFloat16
//   Bits    Narrow<T>(df, Vec<DF> v)
//   void    NarrowPair(df, first, second, T* to)   two Narrows side by side, in fewer instructions
//
// Pointers need only the alignment of T. The two that write memory also take `non_temporal`, for
// which `to` must be aligned to all that they write.
#if defined(HALFPIPE_SIMD_WIDEN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_WIDEN_INL_H_
#undef HALFPIPE_SIMD_WIDEN_INL_H_
#else
#define HALFPIPE_SIMD_WIDEN_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "halfpipe/half.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr bool kConvertsF16 =
    HWY_TARGET <= HWY_AVX2 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64);

template <class DF>
using BitsTag = hn::Rebind<uint16_t, DF>;

template <typename T, class DF>
HWY_INLINE hn::Vec<DF> Widen(DF df, hn::Vec<BitsTag<DF>> bits) {
  const hn::RebindToUnsigned<DF> du;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return hn::BitCast(df, hn::ShiftLeft<16>(hn::PromoteTo(du, bits)));
  } else if constexpr (kConvertsF16) {
    return hn::PromoteTo(df, hn::BitCast(hn::Rebind<hwy::float16_t, DF>(), bits));
  } else {
    const hn::RebindToSigned<DF> di;
    const auto wide = hn::PromoteTo(du, bits);
    const auto size = hn::BitCast(di, hn::And(wide, hn::Set(du, 0x7fff)));
    const auto rebias = hn::IfThenElse(hn::Gt(size, hn::Set(di, 0x7bff)), hn::Set(di, 224 << 23),
                                       hn::Set(di, 112 << 23));
    const auto normal = hn::BitCast(df, hn::Add(hn::ShiftLeft<13>(size), rebias));
    const auto subnormal = hn::Mul(hn::ConvertTo(df, size), hn::Set(df, 0x1p-24F));
    const auto is_subnormal = hn::RebindMask(df, hn::Lt(size, hn::Set(di, 0x400)));
    const auto sign = hn::BitCast(df, hn::ShiftLeft<31>(hn::ShiftRight<15>(wide)));
    return hn::Or(hn::IfThenElse(is_subnormal, subnormal, normal), sign);
  }
}

// The bits of the nearest T, sign-extended to i32 so that a saturating pack leaves them alone.
template <typename T, class DF>
HWY_INLINE hn::Vec<hn::RebindToSigned<DF>> RoundedBits(DF df, hn::Vec<DF> v) {
  const hn::RebindToUnsigned<DF> du;
  const hn::RebindToSigned<DF> di;
  const auto nan = hn::BitCast(di, hn::VecFromMask(df, hn::IsNaN(v)));
  const auto bits = hn::BitCast(du, v);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    const auto rounded = hn::Add(hn::Add(bits, hn::Set(du, 0x7fff)), odd);
    return hn::Or(hn::ShiftRight<16>(hn::BitCast(di, rounded)), nan);
  } else {
    const auto size = hn::And(bits, hn::Set(du, 0x7fffffff));
    const auto odd = hn::And(hn::ShiftRight<13>(size), hn::Set(du, 1));
    const auto rounded = hn::Add(hn::Sub(size, hn::Set(du, (112 << 23) - 0xfff)), odd);
    const auto normal = hn::Min(hn::BitCast(di, hn::ShiftRight<13>(rounded)), hn::Set(di, 0x7c00));
    // The ulp of 0.5 in f32 equals the smallest subnormal f16, so adding 0.5 rounds to a multiple
    // of it.
    const auto half = hn::Set(df, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(df, size), half)), hn::BitCast(di, half));
    const auto is_subnormal = hn::Lt(hn::BitCast(di, size), hn::Set(di, 113 << 23));
    const auto sign = hn::And(hn::ShiftRight<31>(hn::BitCast(di, v)), hn::Set(di, -0x8000));
    return hn::Or3(hn::IfThenElse(is_subnormal, subnormal, normal), sign, nan);
  }
}

template <typename T, class DF>
HWY_INLINE hn::Vec<BitsTag<DF>> Narrow(DF df, hn::Vec<DF> v) {
  const BitsTag<DF> d16;
  if constexpr (std::is_same_v<T, Half> && kConvertsF16) {
    return hn::BitCast(d16, hn::DemoteTo(hn::Rebind<hwy::float16_t, DF>(), v));
  } else {
    return hn::BitCast(d16, hn::DemoteTo(hn::Rebind<int16_t, DF>(), RoundedBits<T>(df, v)));
  }
}

template <class DF, typename T>
HWY_INLINE hn::Vec<DF> Widen(DF df, const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(df, from);
  } else if constexpr (sizeof(T) == 1) {
    const hn::RebindToSigned<DF> di;
    return hn::ConvertTo(df, hn::PromoteTo(di, hn::LoadU(hn::Rebind<T, DF>(), from)));
  } else {
    return Widen<T>(df, hn::LoadU(BitsTag<DF>(), reinterpret_cast<const uint16_t*>(from)));
  }
}

// There are no non-temporal stores for vectors under 16 bytes.
template <class D>
HWY_INLINE void Put(hn::Vec<D> v, D d, hn::TFromD<D>* to, bool non_temporal) {
  if constexpr (hn::MaxLanes(D()) * sizeof(*to) >= 16) {
    if (HWY_UNLIKELY(non_temporal)) return hn::Stream(v, d, to);
  }
  hn::StoreU(v, d, to);
}

template <class DF, typename T>
HWY_INLINE void Narrow(DF df, hn::Vec<DF> v, T* to, bool non_temporal = false) {
  if constexpr (std::is_same_v<T, float>) {
    Put(v, df, to, non_temporal);
  } else {
    Put(Narrow<T>(df, v), BitsTag<DF>(), reinterpret_cast<uint16_t*>(to), non_temporal);
  }
}

template <class DF, typename T>
HWY_INLINE void NarrowPair(DF df, hn::Vec<DF> first, hn::Vec<DF> second, T* to,
                           bool non_temporal = false) {
#if HWY_TARGET == HWY_AVX2
  // One pack and one permute narrow both vectors at once.
  if constexpr (std::is_same_v<T, BFloat16> && hn::MaxLanes(DF()) == 8) {
    const __m256i packed =
        _mm256_packs_epi32(RoundedBits<T>(df, first).raw, RoundedBits<T>(df, second).raw);
    const hn::Repartition<uint16_t, DF> d16;
    Put(hn::Vec<decltype(d16)>{_mm256_permute4x64_epi64(packed, 0xd8)}, d16,
        reinterpret_cast<uint16_t*>(to), non_temporal);
    return;
  }
#elif HWY_TARGET == HWY_AVX3
  // Masks shorten the rounding, and one permutation takes the upper halves of both vectors.
  if constexpr (std::is_same_v<T, BFloat16> && hn::MaxLanes(DF()) == 16) {
    const hn::RebindToUnsigned<DF> du;
    const hn::Repartition<uint16_t, DF> d16;
    const auto carried = [&](const hn::Vec<DF>& v) HWY_ATTR {
      const auto bits = hn::BitCast(du, v);
      const auto half = hn::IfThenElse(hn::TestBit(bits, hn::Set(du, 0x10000)), hn::Set(du, 0x8000),
                                       hn::Set(du, 0x7fff));
      const auto is_nan = hn::RebindMask(du, hn::IsNaN(v));
      return hn::BitCast(d16, hn::IfThenElse(is_nan, hn::Set(du, ~0U), bits + half));
    };
    Put(hn::ConcatOdd(d16, carried(second), carried(first)), d16, reinterpret_cast<uint16_t*>(to),
        non_temporal);
    return;
  }
#endif
  if (HWY_UNLIKELY(non_temporal)) {
    Narrow(df, first, to, /*non_temporal=*/true);
    Narrow(df, second, to + hn::Lanes(df), /*non_temporal=*/true);
  } else {
    Narrow(df, first, to);
    Narrow(df, second, to + hn::Lanes(df));
  }
}

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
