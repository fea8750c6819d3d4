// Runs a tape program block by block.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// Called after each block with one of the program's results.
using ResultSink = absl::FunctionRef<void(const Rect& block, int result, Strip lanes)>;

// `given` are the recipe's, from the first row and column of `area` on.
absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> given, ResultSink sink);
absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> given = {});

// On one core, roughly.
double SecondsPerElement(const TapeProgram& program);

// Cuts `area` into tiles for `workers`: not so small that handing them out costs much, nor so large
// that other calls wait long. Tiles start at multiples of `column_step`.
Grid TilesOf(const TapeProgram& program, const Rect& area, int workers, int64_t column_step);

}  // namespace halfpipe::cpu
