// The filter rejects most keys with one load. The rest are listed, and then take each step of their
// binary searches together, so that their loads overlap. No branch depends on a key, and the
// loads are scalar, for the reason given in lanes/lookup_kernels.cc.
#include "kernels/simd/rank/contains.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/ops/key_set.h"

namespace halfpipe::simd {
namespace {

constexpr int64_t kKeysPerSearch = 1024;
constexpr int64_t kKeysPerPrefetch = 32;

// `size` is the number of the set's keys, and `count` is at most kKeysPerSearch.
void ContainsChunk(const int64_t* set, int64_t size, const int64_t* keys, int64_t count,
                   float* found, PacedPrefetch& ahead) {
  std::array<int64_t, kKeysPerSearch> passed;  // positions in `keys`
  int64_t passes = 0;
  for (int64_t first = 0; first < count; first += kKeysPerPrefetch) {
    ahead.Tick();
    const int64_t end = std::min(first + kKeysPerPrefetch, count);
#pragma GCC unroll 8
    for (int64_t i = first; i < end; ++i) {
      const uint64_t bit = FilterBitOf(keys[i], size);
      passed[passes] = i;
      passes += set[bit / 64] >> bit % 64 & 1;
    }
  }

  // Each search narrows a range of `left` keys, from `start` on, to the last that is no greater.
  const int64_t* sorted = set + size;
  std::array<int64_t, kKeysPerSearch> start;
  std::fill_n(start.begin(), passes, 0);
  for (int64_t left = size; left > 1; left -= left / 2) {
    const int64_t half = left / 2;
    for (int64_t i = 0; i < passes; ++i) {
      start[i] += half & -static_cast<int64_t>(sorted[start[i] + half] <= keys[passed[i]]);
    }
  }
  std::fill_n(found, count, 0.0F);
  for (int64_t i = 0; i < passes; ++i) {
    found[passed[i]] = static_cast<float>(sorted[start[i]] == keys[passed[i]]);
  }
}

}  // namespace

void Contains(std::span<const int64_t> set, std::span<const int64_t> keys, float* found,
              CacheLines prefetch) {
  const int64_t count = std::ssize(keys);
  PacedPrefetch ahead(prefetch, DivideUp(count, kKeysPerPrefetch));
  for (int64_t first = 0; first < count; first += kKeysPerSearch) {
    ContainsChunk(set.data(), std::ssize(set) / 2, keys.data() + first,
                  std::min(kKeysPerSearch, count - first), found + first, ahead);
  }
}

}  // namespace halfpipe::simd
