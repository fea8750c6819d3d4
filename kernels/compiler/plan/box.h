// Cuts a range of a step's rows into rectangular pieces of its index space.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "halfpipe/dtype.h"
#include "kernels/compiler/plan/loop_nest.h"

namespace halfpipe {

// A rectangular part of an index space. Both members have the rank of that space.
struct Box {
  Shape start;
  Shape shape;

  // The position of the box's first element under a layout of the index space.
  int64_t OffsetIn(const Layout& layout) const;
  // The lowest and highest element that the box can touch through `access`. For a gather, that
  // covers every valid index.
  Extent ExtentIn(const Access& access) const;
  // The part of the box that is inside a window of `nest`, if there is any.
  std::optional<Box> Within(const LoopNest& nest, const Window& window) const;
};

// Covers rows `begin` to `end`, in order, with at most two boxes for each axis.
std::vector<Box> BoxesOf(const LoopNest& nest, int64_t begin, int64_t end);

// Widens `extent` to cover all of `axis`, given that it covers the elements at index 0 of it.
Extent Extended(Extent extent, BufferAxis axis);

}  // namespace halfpipe
