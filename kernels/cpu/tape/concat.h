// Loads a block of a concat from the parts that it covers.
#pragma once

#include <cstddef>
#include <span>

#include "halfpipe/dtype.h"
#include "kernels/cpu/tape/walk.h"

namespace halfpipe::cpu {

// A view, valid while a tape runs.
struct ConcatReader {
  // The walks of all the step's accesses, and the memory of each.
  std::span<const Walk> walks;
  const Region* regions;
  // These index `walks`: the iota that gives the coordinate along the concatenated axis, and the
  // parts in the order of their windows.
  int position;
  std::span<const int> parts;

  // The part whose window has `coordinate`, and those after it.
  std::span<const int> PartsFrom(int64_t coordinate) const;
  // The address of the block, if it lies in one part as dense rows of `dtype`. Otherwise null.
  std::byte* DenseAddress(const Rect& block, DType dtype) const;
  // Copies the block to `to`. `dtype` is either that of every part, or that of their lanes.
  void Collect(const Rect& block, DType dtype, Strip to) const;
};

}  // namespace halfpipe::cpu
