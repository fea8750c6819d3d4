#include "bench/limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/limits.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::bench::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int64_t kLine = 16;
constexpr int64_t kAhead = 512;

void Prefetch(const float* address) { __builtin_prefetch(address, /*rw=*/0, /*locality=*/2); }

int64_t MultiplyAdd(int64_t rounds) {
  // Enough independent chains to hide the latency of every FMA unit, and few enough for registers.
  constexpr int kChains = HWY_ARCH_ARM_A64 ? 24 : 12;
  const Tag d;
  volatile float opaque = 0.3F;
  const auto factor = hn::Set(d, opaque);
  hn::Vec<Tag> sums[kChains];
  HWY_UNROLL(24)
  for (auto& sum : sums) sum = hn::Set(d, opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    HWY_UNROLL(24)
    for (auto& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
  HWY_UNROLL(24)
  for (const auto& sum : sums) opaque = hn::GetLane(hn::SumOfLanes(d, sum));
  return 2 * kLanes * kChains * rounds;
}

float Sum(std::span<const float> values, int streams, bool prefetch) {
  const Tag d;
  const int64_t run = std::ssize(values) / streams;
  auto total = hn::Zero(d);
  for (int64_t start = 0; start < run; start += kLine) {
    auto part = hn::Zero(d);
    for (int64_t stream = 0; stream < streams; ++stream) {
      const float* line = values.data() + stream * run + start;
      if (prefetch) Prefetch(line + kAhead);
      for (int64_t i = 0; i < kLine; i += kLanes) part = hn::Add(part, hn::Load(d, line + i));
    }
    total = hn::Add(total, part);
  }
  return hn::GetLane(hn::SumOfLanes(d, total));
}

void Add(std::span<const float> a, std::span<const float> b, std::span<float> sum,
         bool bypass_cache, bool prefetch) {
  const Tag d;
  for (int64_t i = 0; i < std::ssize(sum); i += kLanes) {
    if (prefetch) {
      Prefetch(&a[i] + kAhead);
      Prefetch(&b[i] + kAhead);
    }
    const auto value = hn::Add(hn::Load(d, &a[i]), hn::Load(d, &b[i]));
    if (bypass_cache) {
      hn::Stream(value, d, &sum[i]);
    } else {
      if (prefetch) Prefetch(&sum[i] + kAhead);
      hn::Store(value, d, &sum[i]);
    }
  }
  hwy::FlushStream();
}

}  // namespace
}  // namespace halfpipe::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::bench {

HWY_EXPORT(MultiplyAdd);
HWY_EXPORT(Sum);
HWY_EXPORT(Add);

int64_t MultiplyAdd(int64_t rounds) { return HWY_DYNAMIC_DISPATCH(MultiplyAdd)(rounds); }

float Sum(std::span<const float> values, int streams, bool prefetch) {
  return HWY_DYNAMIC_DISPATCH(Sum)(values, streams, prefetch);
}

void Add(std::span<const float> a, std::span<const float> b, std::span<float> sum,
         bool bypass_cache, bool prefetch) {
  HWY_DYNAMIC_DISPATCH(Add)(a, b, sum, bypass_cache, prefetch);
}

}  // namespace halfpipe::bench
#endif
