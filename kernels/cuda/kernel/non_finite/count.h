// Counts the NaNs and infinities in a strided array, for profiles. It compares bits, so one kernel
// serves every float type.
#pragma once

#include "kernels/cuda/kernel/non_finite/abi.h"
#include "kernels/cuda/kernel/platform.h"

namespace halfpipe::kernel {

HP_DEVICE void CountNonFinite(const NonFiniteArguments& arguments) {
  NonFiniteCounts own;
  for (Word i = arguments.begin + BlockInGrid() * kBlockThreads + ThreadInBlock();
       i < arguments.end; i += BlockCount() * kBlockThreads) {
    Word offset = 0;
    Word rest = i;
    for (int axis = arguments.rank - 1; axis > 0; --axis) {
      offset += rest % arguments.sizes[axis] * arguments.strides[axis];
      rest /= arguments.sizes[axis];
    }
    offset += rest * arguments.strides[0];
    const Word address = arguments.origin + offset * arguments.element_bytes;
    const unsigned magnitude = arguments.element_bytes == 2
                                   ? Global<unsigned short>(address) & 0x7fffU
                                   : Global<unsigned>(address) & 0x7fffffffU;
    own.nans += magnitude > arguments.infinity ? 1 : 0;
    own.infinities += magnitude == arguments.infinity ? 1 : 0;
  }
  NonFiniteCounts& counts = Global<NonFiniteCounts>(arguments.counts);
  if (own.nans != 0) AddAtomically(counts.nans, own.nans);
  if (own.infinities != 0) AddAtomically(counts.infinities, own.infinities);
}

}  // namespace halfpipe::kernel
