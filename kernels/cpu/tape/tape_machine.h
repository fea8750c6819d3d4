// The interpreter of tape programs. It runs all operations on one block, and then moves to the
// next, so intermediate values stay in L1.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

// `supplied` holds the values of Recipe::supplied, starting at the first row and column of `area`.
// `sink` receives the program's results, block by block.
absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> supplied, ResultSink sink);
// The same, with the share's memory, and with `share.yields` as the sink.
absl::Status RunTape(const TapeProgram& program, const Share& share, const Rect& area,
                     std::span<const Strip> supplied = {});

// A rough estimate for one core.
double SecondsPerElement(const TapeProgram& program);

// With this `column_step`, the tiles of one row share no cache line of a dense result.
inline constexpr int64_t kTileColumnStep = 64;

// Cuts `area` into tiles for `workers`: not so small that handing them out costs much, nor so large
// that other calls wait long. Tiles start at multiples of `column_step`.
Grid TilesOf(const TapeProgram& program, const Rect& area, int workers, int64_t column_step);

}  // namespace halfpipe::cpu
