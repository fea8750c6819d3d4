// What the host passes to the kernel of scan.h.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

// The positions at which a row's additions nest; see scan.h. A segment is a whole number of steps
// of the largest team.
inline constexpr int kScanRunGroups = 16;
inline constexpr int kScanSegment = 4 * kGroup * kBlockThreads;
// The room for one running total.
inline constexpr int kScanTotalBytes = 16;
inline constexpr int kMostScanAxes = 8;

// Scans a chunk of positions, which starts a segment, in every row.
struct ScanArguments {
  Word sizes[kMostScanAxes];
  // As for a tape's load and store: an address, and a stride for each axis.
  Word elements[1 + kMostScanAxes];
  Word results[1 + kMostScanAxes];
  // A total for each row, from the chunk before and for the next. Each is 0 if there is no such
  // chunk.
  Word carry_in;
  Word carry_out;
  // If each segment has blocks of its own: totals [segments][rows], which a first launch writes.
  Word segment_totals;
  int only_totals;  // whether this is that launch
  int rows;
  int span;        // the positions that one block takes
  int row_blocks;  // the blocks that it takes to cover every row once
  int team_shift;  // the base-2 logarithm of the threads that share a row
  // Whether neighbouring threads have neighbouring rows, and not neighbouring groups of one row.
  int across_rows;
};

}  // namespace halfpipe::kernel
