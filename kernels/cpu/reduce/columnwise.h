// Reductions down the columns of a large matrix. A step's rows then cross its memory, so the tape
// runs on the step's transpose, where a vector holds one element each of many rows.
#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

bool RunsBetterColumnwise(const LoopNest& nest);
// With its last two axes swapped.
LoopNest Transposed(const LoopNest& nest);

// The most rows of the original step that run at once.
inline constexpr int64_t kMostAcross = 1024;

// As RunTape(), for a columnwise program and an `area` of its frame. `supplied` hold one float in
// each row of the original step. Result i is reduced by `ops[i]` to one float for each, with the
// bits that a ReduceKernel would give it, and these go to `sink`.
absl::Status RunColumnwise(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                           std::span<const Strip> supplied, std::span<const Op> ops,
                           absl::FunctionRef<void(int result, const float* lanes)> sink);

}  // namespace halfpipe::cpu
