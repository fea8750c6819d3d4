#include "kernels/compiler/plan/box.h"

#include <algorithm>
#include <utility>

namespace halfpipe {

int64_t Box::OffsetIn(const Layout& layout) const {
  int64_t offset = layout.offset;
  for (size_t axis = 0; axis < start.size(); ++axis) offset += start[axis] * layout.strides[axis];
  return offset;
}

Extent Box::ExtentIn(const Access& access) const {
  const Layout from_start{OffsetIn(access.layout), access.layout.strides};
  return Extended(ExtentOf(shape, from_start), access.gathered);
}

std::optional<Box> Box::Within(const LoopNest& nest, const Window& window) const {
  const size_t axis = nest.SeamAxis(window);
  const int64_t first = OffsetIn(nest.accesses[window.position].layout);
  const int64_t begin = std::max(first, window.begin);
  const int64_t end = std::min(first + shape[axis], window.end);
  if (begin >= end) return std::nullopt;
  Box inside = *this;
  inside.start[axis] += begin - first;
  inside.shape[axis] = end - begin;
  return inside;
}

std::vector<Box> BoxesOf(const LoopNest& nest, int64_t begin, int64_t end) {
  const size_t outer_rank = nest.shape.size() - nest.row_rank;
  std::vector<Box> boxes;
  while (begin < end) {
    Box box{Shape(nest.shape.size(), 0), nest.shape};
    // From the innermost axis out, the box takes whole axes, then part of one, then single indices.
    int64_t rows = 1;
    int64_t rest = begin;
    bool growing = true;
    for (size_t axis = outer_rank; axis-- > 0;) {
      const int64_t size = nest.shape[axis];
      box.start[axis] = rest % size;
      rest /= size;
      box.shape[axis] = growing ? std::min(size - box.start[axis], (end - begin) / rows) : 1;
      rows *= box.shape[axis];
      growing = growing && box.shape[axis] == size;
    }
    boxes.push_back(std::move(box));
    begin += rows;
  }
  return boxes;
}

Extent Extended(Extent extent, BufferAxis axis) {
  const int64_t reach = std::max<int64_t>(axis.size - 1, 0) * axis.stride;
  (reach < 0 ? extent.lowest : extent.highest) += reach;
  return extent;
}

}  // namespace halfpipe
