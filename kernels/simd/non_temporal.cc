#include "kernels/simd/non_temporal.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/tensor/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/non_temporal.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Streams whole cache lines only. The partial lines at either end get ordinary stores.
void StreamBytes(uint8_t* to, const uint8_t* from, int64_t bytes, CacheLines prefetch) {
  const hn::CappedTag<uint8_t, kCacheLineBytes> d;
  const int64_t head = std::min(bytes, -reinterpret_cast<intptr_t>(to) & (kCacheLineBytes - 1));
  const int64_t end = head + (bytes - head) / kCacheLineBytes * kCacheLineBytes;
  if (head > 0) std::memcpy(to, from, head);
  PacedPrefetch ahead(prefetch, (end - head) / kCacheLineBytes);
  for (int64_t line = head; line < end; line += kCacheLineBytes) {
    ahead.Tick();
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kCacheLineBytes; i += hn::MaxLanes(d)) {
      hn::Stream(hn::LoadU(d, from + line + i), d, to + line + i);
    }
  }
  if (end < bytes) std::memcpy(to + end, from + end, bytes - end);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(StreamBytes);

void NonTemporalCopy(std::byte* to, const std::byte* from, int64_t bytes, CacheLines prefetch) {
  HWY_DYNAMIC_DISPATCH(StreamBytes)
  (reinterpret_cast<uint8_t*>(to), reinterpret_cast<const uint8_t*>(from), bytes, prefetch);
}

void FinishNonTemporalCopies() { hwy::FlushStream(); }

}  // namespace halfpipe::simd
#endif
