// Counts NaNs and infinities.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halfpipe/dtype.h"

namespace halfpipe {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;

  NonFinite& operator+=(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    return *this;
  }
  friend bool operator==(const NonFinite&, const NonFinite&) = default;
};

// The bits of a float type's positive infinity, or 0 for any other type. Without its sign, a NaN
// has greater bits.
uint32_t InfinityBits(DType dtype);

// Among `count` elements that are `stride` elements apart.
NonFinite CountNonFinite(DType dtype, const std::byte* data, int64_t count, int64_t stride = 1);

}  // namespace halfpipe
