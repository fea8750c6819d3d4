#include "kernels/cpu/common/transposed.h"

#include <algorithm>
#include <cstdlib>

namespace halfpipe::cpu {

bool ReadsAcrossRows(const LoopNest& nest) {
  const size_t outer_rank = nest.shape.size() - nest.row_rank;
  if (outer_rank == 0) return false;
  int votes = 0;
  for (const Access& access : nest.accesses) {
    if (access.is_written || access.buffer == kNoBuffer) continue;
    // Where a gather's own layout stands still, its indices move it.
    const auto distance = [&](int64_t stride) {
      return std::abs(stride != 0 ? stride : access.gathered.stride);
    };
    const int64_t across = distance(access.layout.strides[outer_rank - 1]);
    const int64_t along = distance(access.layout.strides.back());
    if (across != 0 && along != 0) votes += across < along ? 1 : -1;
  }
  return votes > 0;
}

LoopNest Transposed(LoopNest nest) {
  const auto rotate = [&](Shape& axes) {
    const auto first_of_row = axes.end() - nest.row_rank;
    std::rotate(first_of_row - 1, first_of_row, axes.end());
  };
  rotate(nest.shape);
  for (Access& access : nest.accesses) rotate(access.layout.strides);
  nest.row_rank = 1;
  return nest;
}

}  // namespace halfpipe::cpu
