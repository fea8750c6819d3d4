#include "kernels/compiler/plan/steps/product.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/compile_meter.h"

namespace halfpipe {
namespace {

// Whether the operand is the same at every index along `axis`.
bool IsSharedAlong(const LoopNest& nest, const ProductStep::Factor& factor, size_t axis) {
  return std::ranges::all_of(factor, [&](const ProductStep::Part& part) {
    const Access& access = nest.accesses[part.access];
    return access.layout.strides[axis] == 0 &&
           (!access.window || nest.SeamAxis(*access.window) != axis);
  });
}

}  // namespace

Extent ProductStep::ExtentOf(const LoopNest& nest, int access, const Box& box) const {
  const Extent extent = box.ExtentIn(nest.accesses[access]);
  for (const Factor* factor : {&left, &right}) {
    const auto part = std::ranges::find(*factor, access, &Part::access);
    if (part == factor->end()) continue;
    return Extended(extent, {part->depth_end - part->depth_begin, part->depth_stride});
  }
  return extent;
}

bool ProductStep::NeedsWhole(int access) const {
  return std::ranges::find(right, access, &Part::access) != right.end();
}

void ProductStep::RestoreAxes(LoopNest& nest) const {
  const size_t rank = nest.shape.size();
  if (rank == 1 || !IsSharedAlong(nest, right, rank - 2)) nest.InsertUnitAxis(rank - 1);
}

void ProductStep::ForEachSize(SizeVisitor visit) {
  visit(depth);
  for (Factor* factor : {&left, &right}) {
    for (Part& part : *factor) {
      visit(part.depth_stride);
      visit(part.depth_begin);
      visit(part.depth_end);
    }
  }
}

int64_t ProductStep::heap_bytes() const { return HeapBytes(left) + HeapBytes(right); }

std::string ProductStep::Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
  const auto type_of = [&](const Factor& factor, size_t depth_axis) {
    TensorType type{buffers[nest.accesses[factor.front().access].buffer].dtype, nest.shape};
    type.shape[depth_axis] = depth;
    return type.ToString();
  };
  const size_t rank = nest.shape.size();
  return absl::StrCat("matmul ", type_of(left, rank - 1), " @ ", type_of(right, rank - 2));
}

void ProductStep::Verify(const LoopNest& nest) const {
  const size_t rank = nest.shape.size();
  HP_DCHECK(rank >= 2 && nest.row_rank == 1 && depth >= 1);
  HP_DCHECK(IsSharedAlong(nest, left, rank - 1) && IsSharedAlong(nest, right, rank - 2));
  for (const Factor* factor : {&left, &right}) {
    HP_DCHECK(factor->front().depth_begin == 0 && factor->back().depth_end == depth);
  }
  HP_DCHECK(nest.InstructionsOf(Instruction::Kind::kReceive).size() == 1);
  HP_DCHECK(!nest.Has(Instruction::Kind::kReduce));
}

}  // namespace halfpipe
