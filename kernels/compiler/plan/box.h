// Cuts a range of a step's rows into rectangular pieces of its index space.
#pragma once

#include <cstdint>
#include <vector>

#include "halfpipe/dtype.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Both members have the step's rank.
struct Box {
  Shape start;
  Shape shape;

  // The position of the box's first element under a layout of the step.
  int64_t OffsetIn(const Layout& layout) const;
};

// Covers rows `begin` to `end` of `step`, in order, with at most two boxes for each axis.
std::vector<Box> BoxesOf(const Step& step, int64_t begin, int64_t end);

// The lowest and highest element that rows `begin` to `end` can touch through `access`, which is
// one of `step.accesses` itself.
Extent ExtentOf(const Step& step, const Access& access, int64_t begin, int64_t end);

}  // namespace halfpipe
