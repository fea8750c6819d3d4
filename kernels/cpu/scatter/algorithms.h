// The ways to apply a scatter's updates to a table that is already in place. Each is a kernel whose
// share is the whole step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/cpu/scatter/operands.h"

namespace halfpipe::cpu {

// Replaces rows, or adds integers to them, straight in the table.
std::unique_ptr<Kernel> MakeDirectScatter(const ScatterOperands& operands, bool adds);
// For narrow rows. Adds each update to an accumulator for its row, in f64 or i64.
std::unique_ptr<Kernel> MakeAccumulatingScatter(const ScatterOperands& operands);
// For wide rows of floats. Sorts the updates by row, and then sums each row in L1.
std::unique_ptr<Kernel> MakeSortingScatter(const ScatterOperands& operands);

// How many sets of accumulators are worth clearing and merging, if the order of a sum is free.
int64_t AccumulatorSetsFor(const ScatterOperands& operands);

// An algorithm goes through phases, and each takes some rounds of one pass.
struct PhaseRound {
  size_t phase = 0;
  int64_t round = 0;
};
inline PhaseRound PhaseRoundOf(std::span<const int64_t> rounds_by_phase, int pass) {
  PhaseRound at{0, pass};
  while (at.round >= rounds_by_phase[at.phase]) at.round -= rounds_by_phase[at.phase++];
  return at;
}

}  // namespace halfpipe::cpu
