// When a large step should compute a value again, and when it should load one, against fusion's
// usual choice.
#pragma once

#include "kernels/compiler/planner/fuse/fusion_state.h"
#include "kernels/compiler/planner/fuse/traits.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Whether the node is large, and cheaper to compute from tensors in memory than to write out.
bool IsLargeAndLight(const Node& node, const NodeTraits& traits, const Tactics& tactics);

// Whether each user should compute the node, because no band could pass it from one to the next.
// That is so for `x - mean(x, axis=0)`, if one user goes down the columns and another along rows.
bool ShouldRecompute(FusionState& state, NodeId id, const NodeTraits& traits,
                     const Tactics& tactics);

// Whether `use` should load the node, a short row that it would otherwise compute again for each of
// its many rows. A tape already hoists what is constant along a row.
bool ShouldHoist(FusionState& state, NodeId id, const NodeTraits& traits, Use use,
                 const Tactics& tactics);

// Whether `use` reads one strided vector for each of its many rows, as in `x * w[:, 0]`. It should
// then read a contiguous copy.
bool ShouldPack(FusionState& state, Use use, const Tactics& tactics);

}  // namespace halfpipe
