#include "kernels/compiler/graph/layout.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

struct Axis {
  SymInt size = 1;
  SymInt stride = 0;
};
using Axes = absl::InlinedVector<Axis, kMaxRank>;

// The fewest axes that visit the same positions in the same order.
Axes Coalesce(const SymShape& shape, const SymLayout& layout) {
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
SymShape IndexOf(SymInt position, const Axes& axes) {
  SymShape index(axes.size());
  for (size_t i = axes.size(); i-- > 0;) {
    index[i] = position % axes[i].size;
    position /= axes[i].size;
  }
  return index;
}

}  // namespace

SymLayout CoordinateLayout(const SymShape& shape, size_t axis) {
  SymLayout layout{0, SymShape(shape.size(), 0)};
  if (shape[axis] > 1) layout.strides[axis] = 1;
  return layout;
}

bool IsDense(const SymShape& shape, const SymLayout& layout) {
  if (ElementCount(shape) == 0) return true;
  const Axes axes = Coalesce(shape, layout);
  return layout.offset == 0 && (axes.empty() || (axes.size() == 1 && axes[0].stride == 1));
}

bool IsPermutation(const SymShape& shape, const SymLayout& layout, SymInt elements) {
  if (ElementCount(shape) != elements) return false;
  if (elements == 0) return true;
  Axes axes = Coalesce(shape, layout);
  std::ranges::sort(axes, {}, [](const Axis& axis) { return Abs(axis.stride); });
  SymInt covered = 1;
  for (const Axis& axis : axes) {
    if (Abs(axis.stride) != covered) return false;
    covered *= axis.size;
  }
  return ExtentOf(shape, layout).lowest == 0;
}

// A step along an outer axis moves the inner index by a fixed amount along each inner axis, as
// long as no inner index runs off its axis and carries into the next.
std::optional<SymLayout> Compose(const SymShape& outer_shape, const SymLayout& outer,
                                 const SymShape& inner_shape, const SymLayout& inner) {
  SymLayout composed{0, SymShape(outer_shape.size(), 0)};
  if (ElementCount(outer_shape) == 0 || ElementCount(inner_shape) == 0) return composed;

  const Axes axes = Coalesce(inner_shape, inner);
  const SymShape first = IndexOf(outer.offset, axes);
  composed.offset = inner.offset;
  for (size_t a = 0; a < axes.size(); ++a) composed.offset += first[a] * axes[a].stride;

  SymShape lowest = first;
  SymShape highest = first;
  for (size_t i = 0; i < outer_shape.size(); ++i) {
    const SymInt steps = outer_shape[i] - 1;
    if (steps == 0) continue;
    const SymShape second = IndexOf(outer.offset + outer.strides[i], axes);
    for (size_t a = 0; a < axes.size(); ++a) {
      const SymInt move = second[a] - first[a];
      if (Abs(move) > axes[a].size / steps) return std::nullopt;
      (move < 0 ? lowest[a] : highest[a]) += move * steps;
      if (lowest[a] < 0 || highest[a] >= axes[a].size) return std::nullopt;
      composed.strides[i] += move * axes[a].stride;
    }
  }
  return composed;
}

}  // namespace halfpipe
