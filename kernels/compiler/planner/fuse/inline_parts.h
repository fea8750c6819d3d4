// Computes the parts of a concat inside the map that reads them.
#pragma once

#include "kernels/compiler/planner/fuse/fusion_state.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Whether saving a few steps pays for a map's accesses coming in runs of `run` elements. Each run
// is a call of a SIMD loop, so in a large map they must be long.
bool IsWorthCutting(const Group& map, SymInt run, const Tactics& tactics);

// Where a map loads parts of equal width, its index space shrinks to one part's, and its body is
// repeated for each. The maps that stored those parts move into the copies, and are left empty. So
// `x * c + concat([-x[..., n:], x[..., :n]], axis=-1) * s` is one step, which selects nothing.
//
// It runs once every term is defined, since nothing more could fuse into such a map.
void InlineParts(FusionState& state, const Tactics& tactics);

}  // namespace halfpipe
