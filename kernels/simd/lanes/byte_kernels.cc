#include "kernels/simd/lanes/byte_kernels.h"

#include <cstdint>
#include <type_traits>

#include "kernels/tensor/memory.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/byte_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// Converts as many elements as `df` has lanes.
template <class DF, typename From, typename To>
HWY_INLINE void ConvertVector(DF df, const From* from, To* to, bool non_temporal) {
  const hn::RebindToSigned<DF> di;
  if constexpr (sizeof(To) == 1) {
    const hn::Rebind<uint8_t, DF> d8;
    Put(hn::DemoteTo(d8, hn::And(hn::LoadU(di, from), hn::Set(di, 0xff))), d8, to, non_temporal);
  } else if constexpr (std::is_same_v<To, int32_t>) {
    Put(hn::PromoteTo(di, hn::LoadU(hn::Rebind<From, DF>(), from)), di, to, non_temporal);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    // A byte has few enough bits to need no rounding.
    const auto bits = hn::ShiftRight<16>(hn::BitCast(di, Widen(df, from)));
    const hn::Rebind<int16_t, DF> d16;
    Put(hn::DemoteTo(d16, bits), d16, reinterpret_cast<int16_t*>(to), non_temporal);
  } else {
    Narrow(df, Widen(df, from), to, non_temporal);
  }
}

template <typename From, typename To>
void Convert(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count,
             const Traffic& traffic) {
  const hn::ScalableTag<float> df;
  constexpr int64_t kLanes = hn::MaxLanes(df);
  const auto* from = static_cast<const From*>(a);
  auto* to = static_cast<To*>(out);
  const bool non_temporal = traffic.non_temporal;
  PacedPrefetch ahead(traffic.prefetch, count / kCacheLineBytes);
  int64_t i = 0;
  for (; i + kCacheLineBytes <= count; i += kCacheLineBytes) {
    ahead.Tick();
    HWY_UNROLL(4)
    for (int64_t j = 0; j < kCacheLineBytes; j += kLanes) {
      ConvertVector(df, from + i + j, to + i + j, non_temporal);
    }
  }
  for (; i + kLanes <= count; i += kLanes) ConvertVector(df, from + i, to + i, non_temporal);
  for (; i < count; ++i) ConvertVector(hn::CappedTag<float, 1>(), from + i, to + i, false);
}

template <typename Byte>
LaneKernel WideningKernel(DType to) {
  if (to == DType::kI32) return Convert<Byte, int32_t>;
  if (!IsFloat(to)) return nullptr;
  return VisitFloatType(to, []<typename T>(T) -> LaneKernel { return Convert<Byte, T>; });
}

LaneKernel ByteKernel(DType from, DType to) {
  if (from == DType::kU8) return WideningKernel<uint8_t>(to);
  if (from == DType::kI8) return WideningKernel<int8_t>(to);
  if (from == DType::kI32 && IsByte(to)) return Convert<int32_t, uint8_t>;
  return nullptr;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(ByteKernel);

LaneKernel FindByteKernel(DType from, DType to) {
  return HWY_DYNAMIC_DISPATCH(ByteKernel)(from, to);
}

}  // namespace halfpipe::simd
#endif
