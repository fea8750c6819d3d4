// Affine maps from an index space into the row-major order of some tensor.
#pragma once

#include <cstdint>
#include <optional>

#include "halfpipe/dtype.h"

namespace halfpipe {

// Index (i, j, ...) maps to offset + i * strides[0] + j * strides[1] + ...
struct Layout {
  int64_t offset = 0;
  Shape strides;

  friend bool operator==(const Layout&, const Layout&) = default;
};

// The row-major layout of `shape`. Axes of size 1 get stride 0.
Layout DenseLayout(const Shape& shape);

// Whether `layout` visits 0, 1, 2, ... over `shape`.
bool IsDense(const Shape& shape, const Layout& layout);

// Whether `layout` visits each of 0 to `elements` - 1 exactly once over `shape`.
bool IsPermutation(const Shape& shape, const Layout& layout, int64_t elements);

// The lowest and highest position that `layout` visits over a non-empty `shape`.
struct Extent {
  int64_t lowest = 0;
  int64_t highest = 0;
};
Extent ExtentOf(const Shape& shape, const Layout& layout);

// Composes a view of a view. `outer` maps `outer_shape` into the row-major order of `inner_shape`,
// and `inner` maps that into a tensor. Returns one equivalent layout over `outer_shape`, or nothing
// if strides cannot express it.
std::optional<Layout> Compose(const Shape& outer_shape, const Layout& outer,
                              const Shape& inner_shape, const Layout& inner);

}  // namespace halfpipe
