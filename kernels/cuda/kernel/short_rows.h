// Reductions along rows of at most kLongestHeldRow elements. Each thread loads its two groups once,
// and holds what it computes from them in registers through all the passes. The additions and their
// order are those of rows.h.
#pragma once

#include "kernels/cuda/kernel/rows.h"

namespace halfpipe::kernel {

struct ShortRowTeam : RowTeam {
  HP_DEVICE explicit ShortRowTeam(const Header& launch) : RowTeam(launch, false) {}
};

// One of a thread's groups. One that lies past the row's end or past the last row stands in for a
// real group, so that it needs no guards but on what it feeds and stores.
template <int kRank>
struct HeldGroup : Spot<kRank, kGroup> {
  HP_DEVICE HeldGroup(const ShortRowTeam& team, int number, const Spot<kRank, 1>& start) {
    const int length = static_cast<int>(team.header.row_length);
    const int position = (team.thread + (number << team.header.team_shift)) * kGroup;
    const int first = position < length ? position : 0;
    HP_UNROLL
    for (int axis = 0; axis < kRank - 1; ++axis) this->index[axis] = start.index[axis];
    this->index[kRank - 1] = static_cast<unsigned>(first);
    this->count = length - first < kGroup ? length - first : kGroup;
    exists = position < length && team.HasRow();
  }

  bool exists;
};

}  // namespace halfpipe::kernel
