// Computes a node inside a group that uses it.
#pragma once

#include "kernels/compiler/planner/fuse/fusion_state.h"

namespace halfpipe {

// Defines the use's term as the node's operation, if its group can compute that. A concat's
// operation is to load from its parts. Whether the group has room is for the caller to ask.
bool TryDefine(FusionState& state, NodeId id, Use use, const Tactics& tactics);

}  // namespace halfpipe
