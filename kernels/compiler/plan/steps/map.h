// Elementwise work: the tape runs once for each element, and is all that the step does.
#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct MapStep {
  // As the program wrote it, before axes were merged. Only `explain` reads it.
  Shape source_shape;

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const {
    return box.ExtentIn(nest.accesses[access]);
  }
  bool NeedsWhole(int /*access*/) const { return false; }
  const ProductStep* product() const { return nullptr; }
  void RestoreAxes(LoopNest& /*nest*/) const {}
  void ForEachSize(SizeVisitor visit) { std::ranges::for_each(source_shape, visit); }
  int64_t heap_bytes() const { return 0; }

  std::string Headline(const LoopNest& /*nest*/, std::span<const Buffer> /*buffers*/) const {
    return absl::StrCat("map [", absl::StrJoin(source_shape, ", "), "]");
  }
  double FlopsPerElement(const LoopNest& /*nest*/) const { return 0; }

  void Verify(const LoopNest& nest) const {
    using enum Instruction::Kind;
    HP_DCHECK(nest.row_rank == 0);
    HP_DCHECK(!nest.Has(kReduce) && !nest.Has(kReceive) && !nest.Has(kYield));
  }

  friend bool operator==(const MapStep&, const MapStep&) = default;
};

}  // namespace halfpipe
