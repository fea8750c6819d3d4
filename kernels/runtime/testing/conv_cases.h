// Convolutions of every kind of geometry and layout, for the tests of each device.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {

struct ConvCase {
  std::string expression;  // of `x` and `w`, with an f32 result
  Shape x;
  Shape w;
};

std::vector<ConvCase> ConvCases();
// Small, with any window, stride, padding, dilation and groups.
ConvCase RandomConvCase(uint64_t seed);

}  // namespace halfpipe
