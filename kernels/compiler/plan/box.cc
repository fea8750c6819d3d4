#include "kernels/compiler/plan/box.h"

#include <algorithm>
#include <limits>

namespace halfpipe {

int64_t Box::OffsetIn(const Layout& layout) const {
  int64_t offset = layout.offset;
  for (size_t axis = 0; axis < start.size(); ++axis) offset += start[axis] * layout.strides[axis];
  return offset;
}

std::vector<Box> BoxesOf(const Step& step, int64_t begin, int64_t end) {
  const size_t outer_rank = step.shape.size() - step.row_rank;
  std::vector<Box> boxes;
  while (begin < end) {
    Box box{Shape(step.shape.size(), 0), step.shape};
    // From the innermost axis out, the box takes whole axes, then part of one, then single indices.
    int64_t rows = 1;
    int64_t rest = begin;
    bool growing = true;
    for (size_t axis = outer_rank; axis-- > 0;) {
      const int64_t size = step.shape[axis];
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

Extent ExtentOf(const Step& step, const Access& access, int64_t begin, int64_t end) {
  const bool holds_ranks = step.top_k > 0 && &access >= &step.accesses[step.tape.back().argument];
  const int64_t extra = std::max<int64_t>(access.extra_size - 1, 0) * access.extra_stride;
  Extent whole{std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()};
  for (Box& box : BoxesOf(step, begin, end)) {
    if (holds_ranks) box.shape.back() = step.top_k;
    const Extent part = ExtentOf(box.shape, {box.OffsetIn(access.layout), access.layout.strides});
    whole.lowest = std::min(whole.lowest, part.lowest + std::min<int64_t>(extra, 0));
    whole.highest = std::max(whole.highest, part.highest + std::max<int64_t>(extra, 0));
  }
  return whole;
}

}  // namespace halfpipe
