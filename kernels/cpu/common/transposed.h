// For steps whose rows are strided in memory, as those of sum(x, axis=0) are. Their tape runs on
// the transposed step, which reads contiguously. Each lane of a vector then belongs to a different
// row.
#pragma once

#include "kernels/compiler/plan/loop_nest.h"

namespace halfpipe::cpu {

// Whether most of what the nest reads lies closer from row to row than along a row.
bool ReadsAcrossRows(const LoopNest& nest);

// The nest with the last axis that numbers its rows moved to the end, where it alone forms a row.
LoopNest Transposed(LoopNest nest);

}  // namespace halfpipe::cpu
