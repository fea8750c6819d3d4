#include "kernels/simd/matmul/subnormal_kernels.h"

#include <cstdint>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/matmul/subnormal_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

#if HWY_TARGET <= HWY_AVX2
using DoubleTag = hn::ScalableTag<double>;
using Doubles = hn::Vec<DoubleTag>;
using NarrowTag = hn::Rebind<float, DoubleTag>;

// a + b, with the lowest bit set if it is inexact and the rest truncated. Rounding that again, to
// f32, gives what rounding the exact sum would.
HWY_INLINE Doubles AddRoundingToOdd(Doubles a, Doubles b) {
  const DoubleTag d;
  const hn::RebindToUnsigned<DoubleTag> du;
  const Doubles sum = a + b;
  const Doubles from_b = sum - a;
  const Doubles error = (a - (sum - from_b)) + (b - from_b);  // Knuth's TwoSum; NaN if not finite
  const auto ones_if = [&](auto test)
                           HWY_ATTR { return hn::BitCast(du, hn::VecFromMask(d, test)); };
  const auto truncated = hn::BitCast(du, sum) + ones_if(error * sum < hn::Zero(d));
  return hn::BitCast(d, truncated | (ones_if(hn::Abs(error) > hn::Zero(d)) & hn::Set(du, 1)));
}

// The product is exact in f64. That of two 16-bit floats has no more bits than an f32, and a sum of
// two such numbers may be rounded to f64 first without changing the result.
template <bool kHalfFactors>
HWY_INLINE hn::Vec<NarrowTag> MulAddInDoubles(Doubles a, Doubles b, hn::Vec<NarrowTag> sum) {
  const Doubles wide = hn::PromoteTo(DoubleTag(), sum);
  return hn::DemoteTo(NarrowTag(),
                      kHalfFactors ? hn::MulAdd(a, b, wide) : AddRoundingToOdd(a * b, wide));
}

template <bool kHalfFactors, int kVectors>
HWY_NOINLINE void MultiplyRow(const MicroProduct& product, int row) {
  constexpr int kLanes = hn::MaxLanes(NarrowTag());
  constexpr int kParts = kVectors * kVectorLanes / kLanes;
  const NarrowTag dn;
  const float* a = product.a + row * product.a_pitch;
  const auto* b = static_cast<const float*>(product.b);
  float* c = product.c + row * product.c_pitch;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.
  hn::Vec<NarrowTag> sums[kParts];
  HWY_UNROLL(8)
  for (int64_t i = 0; i < kParts; ++i)
    sums[i] = product.starts_chain ? hn::Zero(dn) : hn::LoadU(dn, c + i * kLanes);
  for (int64_t k = 0; k < product.depth; ++k) {
    const Doubles factor = hn::Set(DoubleTag(), a[k]);
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kParts; ++i, b += kLanes) {
      sums[i] = MulAddInDoubles<kHalfFactors>(factor, hn::PromoteTo(DoubleTag(), hn::Load(dn, b)),
                                              sums[i]);
    }
  }
  HWY_UNROLL(8)
  for (int64_t i = 0; i < kParts; ++i) hn::StoreU(sums[i], dn, c + i * kLanes);
}

template <bool kHalfFactors, int kVectors, int kRows>
void Multiply(const MicroProduct& product, Prefetcher& /*ahead*/) {
  for (int row = 0; row < kRows; ++row) MultiplyRow<kHalfFactors, kVectors>(product, row);
}

template <bool kHalfFactors, int kVectors, int... kRow>
constexpr Microkernels::ByRows ListByRows(std::integer_sequence<int, kRow...> /*all*/) {
  return {Multiply<kHalfFactors, kVectors, kRow + 1>...};
}

template <bool kHalfFactors, int... kVector>
const Microkernels::ByVectors* List(std::integer_sequence<int, kVector...> /*all*/) {
  static constexpr Microkernels::ByVectors kAll = {ListByRows<kHalfFactors, kVector + 1>(
      std::make_integer_sequence<int, Microkernels::kMaxRows>())...};
  return &kAll;
}
#endif

const Microkernels::ByVectors* KernelsInDoubles([[maybe_unused]] bool has_half_factors) {
#if HWY_TARGET <= HWY_AVX2
  constexpr auto kVectors = std::make_integer_sequence<int, kMaxVectors>();
  return has_half_factors ? List<true>(kVectors) : List<false>(kVectors);
#else
  return nullptr;
#endif
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(KernelsInDoubles);

const Microkernels::ByVectors* SubnormalKernels(bool has_half_factors) {
  return HWY_DYNAMIC_DISPATCH(KernelsInDoubles)(has_half_factors);
}

}  // namespace halfpipe::simd
#endif
