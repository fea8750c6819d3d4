// Rounding of sizes and counts, which are never negative.
#pragma once

#include <cstdint>

namespace halfpipe {

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }

}  // namespace halfpipe
