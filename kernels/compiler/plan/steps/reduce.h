// Reductions along rows, with the elementwise work before and after them: a sum, a softmax, a norm.
// The reductions are the tape's kReduce instructions.
#pragma once

#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct ReduceStep {
  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const {
    return box.ExtentIn(nest.accesses[access]);
  }
  bool NeedsWhole(int /*access*/) const { return false; }
  const ProductStep* product() const { return nullptr; }
  void RestoreAxes(LoopNest& /*nest*/) const {}
  void ForEachSize(SizeVisitor /*visit*/) {}
  int64_t heap_bytes() const { return 0; }

  std::string Headline(const LoopNest& nest, std::span<const Buffer> /*buffers*/) const {
    return absl::StrCat("rows [", nest.row_count(), ", ", nest.row_length(), "]");
  }
  double FlopsPerElement(const LoopNest& /*nest*/) const { return 0; }

  void Verify(const LoopNest& nest) const {
    using enum Instruction::Kind;
    HP_DCHECK(nest.row_rank > 0);
    HP_DCHECK(nest.Has(kReduce) && !nest.Has(kReceive) && !nest.Has(kYield));
  }

  friend bool operator==(const ReduceStep&, const ReduceStep&) = default;
};

// The last step of a sum that the planner split: each row holds the sums of the segments of a
// longer row. A device may add them just as it would have within that row, and so get the same
// bits.
//
// The tape is a load, a sum and a store. Both buffers are f32, and are accessed whole and in order.
struct SegmentSumStep : ReduceStep {};

}  // namespace halfpipe
