// Changes chosen rows of a table. The tape is a map that stores the table as it was, densely. The
// step then applies the updates to that copy. The whole index space is one row of the step.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct ScatterStep {
  // Whether an update is added to its row. Otherwise it replaces the row, and the last one wins.
  // Floats are summed in f32 or wider and rounded to the table's type once; integers wrap.
  bool adds = false;
  // The access of the tape's only store, whose buffer is `height` rows of `width` elements.
  int table = 0;
  int64_t height = 1;
  int64_t width = 1;
  // These two accesses address the first id and the first update, and have only strides of 0. The
  // ids may be of any integer type, and the updates of any type that has the table's lanes. A
  // negative id counts from the end, and one out of range ends the run with OUT_OF_RANGE.
  int ids = 0;
  int updates = 0;
  int64_t count = 1;  // of each
  int64_t id_stride = 0;
  int64_t update_stride = 0;
  int64_t column_stride = 0;  // within an update

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const {
    const Extent first = box.ExtentIn(nest.accesses[access]);
    if (access == ids) return Extended(first, {count, id_stride});
    if (access != updates) return first;
    return Extended(Extended(first, {count, update_stride}), {width, column_stride});
  }
  bool NeedsWhole(int /*access*/) const { return true; }
  const ProductStep* product() const { return nullptr; }
  void RestoreAxes(LoopNest& /*nest*/) const {}
  void ForEachSize(SizeVisitor visit) {
    for (int64_t* size : {&height, &width, &count, &id_stride, &update_stride, &column_stride}) {
      visit(*size);
    }
  }
  int64_t heap_bytes() const { return 0; }

  std::string Headline(const LoopNest& /*nest*/, std::span<const Buffer> /*buffers*/) const {
    return absl::StrCat("scatter [", count, ", ", width, "] into [", height, ", ", width, "]");
  }
  double FlopsPerElement(const LoopNest& /*nest*/) const {
    return adds ? static_cast<double>(count) / static_cast<double>(height) : 0;
  }

  void Verify(const LoopNest& nest) const {
    using enum Instruction::Kind;
    HP_DCHECK(nest.row_count() == 1 && nest.elements() == height * width && count >= 1);
    HP_DCHECK(nest.InstructionsOf(kStore).size() == 1 && nest.accesses[table].is_written);
    HP_DCHECK(!nest.Has(kReduce) && !nest.Has(kReceive) && !nest.Has(kYield));
  }

  friend bool operator==(const ScatterStep&, const ScatterStep&) = default;
};

}  // namespace halfpipe
