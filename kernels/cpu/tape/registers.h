// Register allocation for a tape program. A register is an array in scratch memory that holds one
// value for a whole block. Blocks are sized so that the registers fit L1.
#pragma once

#include <cstdint>

#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

void AssignRegisters(TapeProgram& program);

}  // namespace halfpipe::cpu
