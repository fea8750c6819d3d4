// Converts arrays between float and the 16-bit types with the best SIMD that this machine has.
//
//   std::vector<float> floats = ...;
//   std::vector<halfpipe::Half> halves(floats.size());
//   halfpipe::Convert(floats, halves);
//
// Results are those of the conversions in half.h, except that a NaN may become any other NaN.
#pragma once

#include <cstddef>
#include <span>

#include "halfpipe/half.h"

namespace halfpipe {

// Each converts as many elements as the shorter span has, and returns that number. The spans must
// not overlap. Thread-safe.
size_t Convert(std::span<const Half> from, std::span<float> to);
size_t Convert(std::span<const BFloat16> from, std::span<float> to);
size_t Convert(std::span<const float> from, std::span<Half> to);
size_t Convert(std::span<const float> from, std::span<BFloat16> to);

}  // namespace halfpipe
