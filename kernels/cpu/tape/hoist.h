// Loop-invariant code motion for tape programs.
#pragma once

#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// Whether a row of the frame is likely to take several blocks. Consecutive blocks then have their
// rows in common, and otherwise their columns.
inline bool HasLongRows(const Frame& frame) { return frame.columns > 4096; }

// Sets Operation::is_hoisted, before registers are assigned.
void HoistInvariants(TapeProgram& program);

}  // namespace halfpipe::cpu
