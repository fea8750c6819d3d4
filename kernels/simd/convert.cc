#include "halfpipe/convert.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/convert.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

void FromF16(const Half* from, float* to, int64_t count) { MapVectors<Same>(to, count, {}, from); }
void FromBf16(const BFloat16* from, float* to, int64_t count) {
  MapVectors<Same>(to, count, {}, from);
}
void ToF16(const float* from, Half* to, int64_t count) { MapVectors<Same>(to, count, {}, from); }
void ToBf16(const float* from, BFloat16* to, int64_t count) {
  MapVectors<Same>(to, count, {}, from);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {
namespace {

HWY_EXPORT(FromF16);
HWY_EXPORT(FromBf16);
HWY_EXPORT(ToF16);
HWY_EXPORT(ToBf16);

auto Loop(const Half* /*from*/, float* /*to*/) { return HWY_DYNAMIC_DISPATCH(FromF16); }
auto Loop(const BFloat16* /*from*/, float* /*to*/) { return HWY_DYNAMIC_DISPATCH(FromBf16); }
auto Loop(const float* /*from*/, Half* /*to*/) { return HWY_DYNAMIC_DISPATCH(ToF16); }
auto Loop(const float* /*from*/, BFloat16* /*to*/) { return HWY_DYNAMIC_DISPATCH(ToBf16); }

template <typename From, typename To>
size_t Run(std::span<const From> from, std::span<To> to) {
  const size_t count = std::min(from.size(), to.size());
  Loop(from.data(), to.data())(from.data(), to.data(), static_cast<int64_t>(count));
  return count;
}

}  // namespace
}  // namespace halfpipe::simd

namespace halfpipe {

size_t Convert(std::span<const Half> from, std::span<float> to) { return simd::Run(from, to); }
size_t Convert(std::span<const BFloat16> from, std::span<float> to) { return simd::Run(from, to); }
size_t Convert(std::span<const float> from, std::span<Half> to) { return simd::Run(from, to); }
size_t Convert(std::span<const float> from, std::span<BFloat16> to) { return simd::Run(from, to); }

}  // namespace halfpipe
#endif
