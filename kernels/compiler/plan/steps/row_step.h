// What scans and sorts have in common: the tape yields a row, and the step writes a row of the same
// length.
#pragma once

#include <cstdint>

#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct RowStep {
  // The access through which the results are written. Along the row its stride is more than 1 if
  // the program's axis was not the last.
  int results = 0;

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const {
    return box.ExtentIn(nest.accesses[access]);
  }
  bool NeedsWhole(int /*access*/) const { return false; }
  const ProductStep* product() const { return nullptr; }
  void RestoreAxes(LoopNest& /*nest*/) const {}
  void ForEachSize(SizeVisitor /*visit*/) {}
  int64_t heap_bytes() const { return 0; }
  double FlopsPerElement(const LoopNest& /*nest*/) const { return 1; }

  void Verify(const LoopNest& nest) const {
    using enum Instruction::Kind;
    HP_DCHECK(nest.row_rank == 1 && nest.row_length() > 1 && nest.accesses[results].is_written);
    HP_DCHECK(nest.tape.back().kind == kYield);
    HP_DCHECK(!nest.Has(kStore) && !nest.Has(kReduce) && !nest.Has(kReceive));
  }

  friend bool operator==(const RowStep&, const RowStep&) = default;
};

}  // namespace halfpipe
