// The groups of the nodes that write themselves: top-k, scans, sorts and scatters. Each fuses the
// elementwise work before it, and none after.
#pragma once

#include "kernels/compiler/planner/fuse/fusion_state.h"

namespace halfpipe {

SymShape IndexSpaceOf(const Nodes& nodes, const Node& writer);

// Makes a new group of that shape compute the node.
void SetUpWriter(FusionState& state, NodeId id, int group);

}  // namespace halfpipe
