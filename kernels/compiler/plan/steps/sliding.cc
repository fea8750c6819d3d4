#include "kernels/compiler/plan/steps/sliding.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/check.h"

namespace halfpipe {
namespace {

Extent ExtentOfPlanes(const SlidingStep::Planes& planes, const LoopNest& nest, int access,
                      const Box& box) {
  Extent extent = box.ExtentIn(nest.accesses[access]);
  if (access != planes.access) return extent;
  for (const BufferAxis axis : planes.axes) extent = Extended(extent, axis);
  return extent;
}

void VisitPlanes(SlidingStep::Planes& planes, SizeVisitor visit) {
  for (BufferAxis& axis : planes.axes) {
    visit(axis.size);
    visit(axis.stride);
  }
}

std::string TypeOfPlanes(const SlidingStep::Planes& planes, int64_t count, int64_t channels,
                         const LoopNest& nest, std::span<const Buffer> buffers) {
  return TensorType{buffers[nest.accesses[planes.access].buffer].dtype,
                    {count, channels, planes.axes[1].size, planes.axes[2].size}}
      .ToString();
}

}  // namespace

void SlidingStep::RestoreAxes(LoopNest& nest) const {
  for (Access& access : nest.accesses) {
    Shape strides(shape.size(), 0);
    size_t merged = nest.shape.size();
    int64_t covered = 1;  // of the merged axis, by the axes that follow this one
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (shape[axis] == 1) continue;
      for (; nest.shape[merged - 1] == covered; --merged) covered = 1;
      strides[axis] = access.layout.strides[merged - 1] * covered;
      covered *= shape[axis];
    }
    access.layout.strides = std::move(strides);
  }
  nest.shape.assign(shape.begin(), shape.end());
  nest.row_rank = row_rank;
}

void SlidingStep::ForEachSize(SizeVisitor visit) {
  VisitPlanes(input, visit);
  std::ranges::for_each(shape, visit);
}

void SlidingStep::Verify(const LoopNest& nest) const {
  using enum Instruction::Kind;
  HP_DCHECK(std::ranges::equal(nest.shape, shape) && nest.row_rank == row_rank);
  HP_DCHECK(nest.InstructionsOf(kReceive).size() == 1 && !nest.Has(kReduce) && !nest.Has(kYield));
}

Extent ConvStep::ExtentOf(const LoopNest& nest, int access, const Box& box) const {
  return ExtentOfPlanes(access == weights.access ? weights : input, nest, access, box);
}

void ConvStep::ForEachSize(SizeVisitor visit) {
  SlidingStep::ForEachSize(visit);
  VisitPlanes(weights, visit);
}

std::string ConvStep::Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
  return absl::StrCat("conv ", TypeOfPlanes(input, shape[0], input.axes[0].size, nest, buffers),
                      " with ",
                      TypeOfPlanes(weights, shape[1], weights.axes[0].size, nest, buffers));
}

Extent PoolStep::ExtentOf(const LoopNest& nest, int access, const Box& box) const {
  return ExtentOfPlanes(input, nest, access, box);
}

std::string PoolStep::Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
  return absl::StrCat("pool ", TypeOfPlanes(input, shape[0], shape[1], nest, buffers), " by ",
                      absl::StrJoin(window.size, " x "));
}

}  // namespace halfpipe
