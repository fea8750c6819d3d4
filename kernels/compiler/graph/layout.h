// Affine maps from an index space into the row-major order of some tensor. A graph's are symbolic,
// and a plan's concrete.
#pragma once

#include <cstdint>
#include <optional>

#include "halfpipe/dtype.h"
#include "kernels/compiler/sizes/sym_shape.h"

namespace halfpipe {

// Index (i, j, ...) maps to offset + i * strides[0] + j * strides[1] + ...
template <typename Int>
struct BasicLayout {
  Int offset = 0;
  absl::InlinedVector<Int, kMaxRank> strides;

  friend bool operator==(const BasicLayout&, const BasicLayout&) = default;
};
using Layout = BasicLayout<int64_t>;
using SymLayout = BasicLayout<SymInt>;

inline Layout HintOf(const SymLayout& layout) {
  return {layout.offset.hint(), HintOf(layout.strides)};
}
inline Layout WithPlaceholders(const SymLayout& layout) {
  return {layout.offset.ValueOrPlaceholder(), WithPlaceholders(layout.strides)};
}

// The row-major layout of `shape`. Axes of size 1 get stride 0.
template <typename Int>
BasicLayout<Int> DenseLayout(const absl::InlinedVector<Int, kMaxRank>& shape) {
  BasicLayout<Int> layout;
  layout.strides.resize(shape.size());
  Int stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1) layout.strides[i] = stride;
    stride *= shape[i];
  }
  return layout;
}

// The layout that gives each index of `shape` its coordinate along `axis`.
SymLayout CoordinateLayout(const SymShape& shape, size_t axis);

// Whether `layout` visits 0, 1, 2, ... over `shape`.
bool IsDense(const SymShape& shape, const SymLayout& layout);

// Whether `layout` visits each of 0 to `elements` - 1 exactly once over `shape`.
bool IsPermutation(const SymShape& shape, const SymLayout& layout, SymInt elements);

// The lowest and highest position that `layout` visits over a non-empty `shape`.
template <typename Int>
struct BasicExtent {
  Int lowest = 0;
  Int highest = 0;
};
using Extent = BasicExtent<int64_t>;

template <typename Int>
BasicExtent<Int> ExtentOf(const absl::InlinedVector<Int, kMaxRank>& shape,
                          const BasicLayout<Int>& layout) {
  BasicExtent<Int> extent{layout.offset, layout.offset};
  for (size_t i = 0; i < shape.size(); ++i) {
    const Int reach = (shape[i] - 1) * layout.strides[i];
    (reach < 0 ? extent.lowest : extent.highest) += reach;
  }
  return extent;
}

// Composes a view of a view. `outer` maps `outer_shape` into the row-major order of `inner_shape`,
// and `inner` maps that into a tensor. Returns one equivalent layout over `outer_shape`, or nothing
// if strides cannot express it.
std::optional<SymLayout> Compose(const SymShape& outer_shape, const SymLayout& outer,
                                 const SymShape& inner_shape, const SymLayout& inner);

}  // namespace halfpipe
