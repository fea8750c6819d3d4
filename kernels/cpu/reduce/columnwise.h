// Reductions down the columns of a large matrix, such as sum(x, axis=0). The step's rows are then
// strided in memory, so the tape runs on the transposed step, which reads contiguously. Each lane
// of a vector then belongs to a different row of the step.
#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_program.h"

namespace halfpipe::cpu {

bool RunsBetterColumnwise(const LoopNest& nest);
// The nest with its last two axes swapped.
LoopNest Transposed(const LoopNest& nest);

// The most rows of the original step that run at once.
inline constexpr int64_t kMostAcross = 1024;

// Like RunTape(), for a columnwise program and an `area` of its transposed frame. Each of
// `supplied` holds one float per row of the original step. Result i is reduced by `ops[i]` to one
// float per such row, with the bits that a row-wise reduction would give, and passed to `sink`.
absl::Status RunColumnwise(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                           std::span<const Strip> supplied, std::span<const Op> ops,
                           absl::FunctionRef<void(int result, const float* lanes)> sink);

}  // namespace halfpipe::cpu
