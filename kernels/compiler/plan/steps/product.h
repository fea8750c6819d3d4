// A batch of matrix products over the index space [batch..., M, N]. The tape is the epilogue: it
// gets each f32 sum through kReceive.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct ProductStep {
  struct Factor {
    // Addresses the operand's element at k = 0. The two operands may have different float types.
    int access = 0;
    int64_t depth_stride = 0;  // along K, in elements
  };

  Factor left;        // its access has stride 0 along N
  Factor right;       // its access has stride 0 along M
  int64_t depth = 1;  // K

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const {
    const Extent extent = box.ExtentIn(nest.accesses[access]);
    for (const Factor& factor : {left, right}) {
      if (access == factor.access) return Extended(extent, {depth, factor.depth_stride});
    }
    return extent;
  }
  bool NeedsWhole(int access) const { return access == right.access; }
  const ProductStep* product() const { return this; }

  // MergeAxes() drops an M axis of size 1, and a batch axis would then be taken for M. This puts
  // the M axis back.
  void RestoreAxes(LoopNest& nest) const {
    const size_t rank = nest.shape.size();
    if (rank == 1 || nest.accesses[right.access].layout.strides[rank - 2] != 0) {
      nest.InsertUnitAxis(rank - 1);
    }
  }

  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
    const auto type_of = [&](const Factor& factor, size_t depth_axis) {
      TensorType type{buffers[nest.accesses[factor.access].buffer].dtype, nest.shape};
      type.shape[depth_axis] = depth;
      return type.ToString();
    };
    const size_t rank = nest.shape.size();
    return absl::StrCat("matmul ", type_of(left, rank - 1), " @ ", type_of(right, rank - 2));
  }
  double FlopsPerElement() const { return 2.0 * static_cast<double>(depth); }

  void Verify(const LoopNest& nest) const {
    const size_t rank = nest.shape.size();
    HP_DCHECK(rank >= 2 && nest.row_rank == 1 && depth >= 1);
    HP_DCHECK(nest.accesses[left.access].layout.strides[rank - 1] == 0);
    HP_DCHECK(nest.accesses[right.access].layout.strides[rank - 2] == 0);
    HP_DCHECK(nest.InstructionsOf(Instruction::Kind::kReceive).size() == 1);
    HP_DCHECK(!nest.Has(Instruction::Kind::kReduce));
  }
};

}  // namespace halfpipe
