// What the host passes to the kernel of scatter.h.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

// Each is a launch. Replacing takes the first two, adding integers only kApply, and adding floats
// all four.
enum ScatterStage : Word { kMarkRows, kApply, kAddFixedPoint, kFinishSums };

// What the ids say of one row of the table.
struct RowMark {
  unsigned last;  // one more than the position of its last update, or 0
  unsigned count;
};

struct ScatterArguments {
  ScatterStage stage;
  Word items;  // of this launch: ids, or elements of updates or of sums
  Word fault;

  Word table;
  Word height;
  Word width;
  // Strides count elements.
  Word ids;
  Word id_stride;
  Word updates;
  Word update_stride;
  Word column_stride;

  // These three start as zeros.
  Word marks;    // RowMark[height]
  Word largest;  // unsigned[][width]: the bits of the largest magnitude in each sum
  Word sums;     // Word[][width]
  // Whether the last two have a row for each update, and not for each row of the table. A row of
  // the table then uses that of its last update.
  Word sums_by_update;
};

}  // namespace halfpipe::kernel
