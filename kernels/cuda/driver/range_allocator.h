// Hands out parts of one block of GPU memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <vector>

#include "kernels/base/arithmetic.h"

namespace halfpipe::cuda {

// The alignment of the driver's allocations, which parts of them keep.
inline constexpr int64_t kMemoryAlignment = 256;

// First fit, so the same calls always give the same offsets. Sizes must be positive.
class RangeAllocator {
 public:
  explicit RangeAllocator(int64_t capacity_bytes) : gaps_{{0, capacity_bytes}} {}

  std::optional<int64_t> Allocate(int64_t bytes) {
    bytes = RoundUp(bytes, kMemoryAlignment);
    const auto gap =
        std::ranges::find_if(gaps_, [&](const Gap& one) { return one.end - one.begin >= bytes; });
    if (gap == gaps_.end()) return std::nullopt;
    const int64_t offset = gap->begin;
    gap->begin += bytes;
    if (gap->begin == gap->end) gaps_.erase(gap);
    return offset;
  }

  void Free(int64_t offset, int64_t bytes) {
    const int64_t end = offset + RoundUp(bytes, kMemoryAlignment);
    auto gap = std::ranges::lower_bound(gaps_, offset, {}, &Gap::end);
    if (gap == gaps_.end() || gap->begin > end) {
      gaps_.insert(gap, {offset, end});
    } else if (gap->begin == end) {
      gap->begin = offset;
    } else if (const auto next = std::next(gap); next != gaps_.end() && next->begin == end) {
      gap->end = next->end;
      gaps_.erase(next);
    } else {
      gap->end = end;
    }
  }

 private:
  struct Gap {
    int64_t begin;
    int64_t end;
  };

  std::vector<Gap> gaps_;  // in order, and no two touch
};

}  // namespace halfpipe::cuda
