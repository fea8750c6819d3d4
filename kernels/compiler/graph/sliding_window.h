// The geometry that convolution and pooling share.
#pragma once

#include <array>
#include <cstdint>

namespace halfpipe {

// How a window slides over an image. Each member has the height and then the width. Along each of
// those, tap t of output position p reads input position p * stride - padding + t * dilation, which
// may lie outside the image.
struct SlidingWindow {
  using Pair = std::array<int32_t, 2>;

  Pair size = {1, 1};
  Pair stride = {1, 1};
  Pair padding = {0, 0};
  Pair dilation = {1, 1};

  int64_t taps() const { return int64_t{size[0]} * size[1]; }
  // The input positions from the first tap to the last.
  int64_t span(int axis) const { return int64_t{size[axis] - 1} * dilation[axis] + 1; }

  friend bool operator==(const SlidingWindow&, const SlidingWindow&) = default;
};

}  // namespace halfpipe
