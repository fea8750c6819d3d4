// What the host passes to the kernels of selection.h and sort.h.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

// Also the largest k, since a block has a thread for each rank.
inline constexpr int kMostSelectionThreads = 1024;
inline constexpr int kMostLeadingAxes = 8;
// The shared memory of a block, before its keys.
inline constexpr int kSelectionCounterBytes = 16;

// An array over the leading axes and one more. Strides count bytes.
struct RowArray {
  Word origin;
  Word strides[kMostLeadingAxes];
  Word last_stride;
};

// One of the best scores so far.
template <typename Lane>
struct alignas(16) Ranked {
  Lane score;
  Word position;
};

// A long row takes two launches: blocks reduce a segment each to its best k keys, the finalists,
// and then one block chooses among those.
enum SelectionStage : int { kWholeRows, kSegments, kFinalists };

// Selects from one chunk of columns, and from what earlier chunks have left in `carry`.
struct SelectionArguments {
  RowArray scores;  // contiguous along the last axis
  RowArray values;
  RowArray positions;
  Word first_position;
  Word carry;      // Ranked[rows][k], best first
  Word finalists;  // keys [rows][k][pitch], a column for each segment
  unsigned sizes[kMostLeadingAxes];
  int leading_axes;
  int rows;
  int columns;
  int k;
  int carried;  // the entries of each row in `carry`
  int is_last;  // whether the result goes to `values` and `positions`, not to `carry`

  SelectionStage stage;
  int segments;
  int segment_length;
  int pitch;
  // These three are powers of two.
  int threads;   // that share a row or a segment
  int maxima;    // from k to `threads`: how many maxima the threshold is chosen among
  int capacity;  // at least 2 k and `threads`: the keys that fit in shared memory
  int unused;    // takes the place of padding, whose bytes would be undefined
};

// A block sorts or merges a tile, with a group for each thread.
inline constexpr int kSortTileShift = 11;
inline constexpr int kSortTile = 1 << kSortTileShift;
static_assert(kSortTile == kGroup * kBlockThreads);
// The keys that it takes in shared memory, with their gaps.
inline constexpr int kSortSlots = kSortTile + kBlockThreads;

// One pass of a merge sort. An array whose origin is 0 is left out.
struct SortArguments {
  RowArray elements;
  RowArray labels;  // stand in for the columns in `positions`
  RowArray values;
  RowArray positions;
  Word rows;
  Word columns;
  Word kept;    // the results of each row
  Word run;     // the length of the runs in `source`, or 0 in the first pass
  Word source;  // keys [rows][columns]
  Word target;  // the same, or 0 in the last pass, which writes the results
  unsigned sizes[kMostLeadingAxes];
  int leading_axes;
  int row_shift;  // the base-2 logarithm of the slots that a row takes in a tile
  unsigned tiles_per_row;
  int descends;
};

}  // namespace halfpipe::kernel
