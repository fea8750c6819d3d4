// Saves a tape program's trips through L1.
#pragma once

#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// Merges float operations into the operation or reduction that alone reads their result, where
// there is a loop for both. It runs before registers are assigned, and changes no bit.
void FuseRuns(TapeProgram& program);

// Sets Operation::lends_rows.
void LendGatheredRows(TapeProgram& program);

}  // namespace halfpipe::cpu
