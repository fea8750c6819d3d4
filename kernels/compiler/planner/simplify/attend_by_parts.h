// Reads keys or values in place when they are a concat along the heads or a batch axis. A concat
// along the positions needs no rewriting, since an AttentionStep reads that as spans.
#pragma once

#include <optional>

#include "kernels/compiler/planner/simplify/nodes.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Returns a concat of one attention for each part, or nullopt if no operand is worth that.
std::optional<NodeId> AttendByParts(const Nodes& nodes, const Node& attention,
                                    const Tactics& tactics, AddNode add);

}  // namespace halfpipe
