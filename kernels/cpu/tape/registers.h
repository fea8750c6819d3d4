// Sizes a tape program's blocks and lays its registers out in scratch.
#pragma once

#include <cstdint>

#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// `block_columns` is as in Recipe.
void AssignRegisters(int64_t block_columns, TapeProgram& program);

}  // namespace halfpipe::cpu
