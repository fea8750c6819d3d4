#include "kernels/compiler/graph/layout.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace halfpipe {
namespace {

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};
using Axes = absl::InlinedVector<Axis, kMaxRank>;

// The fewest axes that visit the same positions in the same order.
Axes Coalesce(const Shape& shape, const Layout& layout) {
  Axes axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const Axis axis{shape[i], layout.strides[i]};
    if (!axes.empty() && axes.back().stride == axis.size * axis.stride) {
      axes.back() = {axes.back().size * axis.size, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// The index along each axis of a row-major position.
Shape IndexOf(int64_t position, const Axes& axes) {
  Shape index(axes.size());
  for (size_t i = axes.size(); i-- > 0;) {
    index[i] = position % axes[i].size;
    position /= axes[i].size;
  }
  return index;
}

}  // namespace

Layout DenseLayout(const Shape& shape) {
  Layout layout{0, Shape(shape.size(), 0)};
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1) layout.strides[i] = stride;
    stride *= shape[i];
  }
  return layout;
}

bool IsDense(const Shape& shape, const Layout& layout) {
  if (ElementCount(shape) == 0) return true;
  const Axes axes = Coalesce(shape, layout);
  return layout.offset == 0 && (axes.empty() || (axes.size() == 1 && axes[0].stride == 1));
}

bool IsPermutation(const Shape& shape, const Layout& layout, int64_t elements) {
  if (ElementCount(shape) != elements) return false;
  if (elements == 0) return true;
  Axes axes = Coalesce(shape, layout);
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  int64_t covered = 1;
  for (const Axis& axis : axes) {
    if (std::abs(axis.stride) != covered) return false;
    covered *= axis.size;
  }
  return ExtentOf(shape, layout).lowest == 0;
}

Extent ExtentOf(const Shape& shape, const Layout& layout) {
  Extent extent{layout.offset, layout.offset};
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t reach = (shape[i] - 1) * layout.strides[i];
    (reach < 0 ? extent.lowest : extent.highest) += reach;
  }
  return extent;
}

// A step along an outer axis moves the inner index by a fixed amount along each inner axis, as
// long as no inner index runs off its axis and carries into the next.
std::optional<Layout> Compose(const Shape& outer_shape, const Layout& outer,
                              const Shape& inner_shape, const Layout& inner) {
  Layout composed{0, Shape(outer_shape.size(), 0)};
  if (ElementCount(outer_shape) == 0 || ElementCount(inner_shape) == 0) return composed;

  const Axes axes = Coalesce(inner_shape, inner);
  const Shape first = IndexOf(outer.offset, axes);
  composed.offset = inner.offset;
  for (size_t a = 0; a < axes.size(); ++a) composed.offset += first[a] * axes[a].stride;

  Shape lowest = first;
  Shape highest = first;
  for (size_t i = 0; i < outer_shape.size(); ++i) {
    const int64_t steps = outer_shape[i] - 1;
    if (steps == 0) continue;
    const Shape second = IndexOf(outer.offset + outer.strides[i], axes);
    for (size_t a = 0; a < axes.size(); ++a) {
      const int64_t move = second[a] - first[a];
      if (std::abs(move) > axes[a].size / steps) return std::nullopt;
      (move < 0 ? lowest[a] : highest[a]) += move * steps;
      if (lowest[a] < 0 || highest[a] >= axes[a].size) return std::nullopt;
      composed.strides[i] += move * axes[a].stride;
    }
  }
  return composed;
}

}  // namespace halfpipe
