// Hands out parts of one block of memory, by their offsets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <vector>

#include "kernels/base/arithmetic.h"

namespace halfpipe {

// First fit, so the same calls always give the same offsets. Sizes must be positive.
class RangeAllocator {
 public:
  RangeAllocator(int64_t capacity_bytes, int64_t alignment)
      : alignment_(alignment), gaps_{{0, capacity_bytes}} {}

  std::optional<int64_t> Allocate(int64_t bytes) {
    bytes = RoundUp(bytes, alignment_);
    const auto gap =
        std::ranges::find_if(gaps_, [&](const Gap& one) { return one.end - one.begin >= bytes; });
    if (gap == gaps_.end()) return std::nullopt;
    const int64_t offset = gap->begin;
    gap->begin += bytes;
    if (gap->begin == gap->end) gaps_.erase(gap);
    return offset;
  }

  void Free(int64_t offset, int64_t bytes) {
    const int64_t end = offset + RoundUp(bytes, alignment_);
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

  int64_t alignment_;
  std::vector<Gap> gaps_;  // in order, and no two touch
};

}  // namespace halfpipe
