// Picks a few rows from a large concat without building it, as in `concat([base, tail])[ids]`.
#pragma once

#include <optional>

#include "kernels/compiler/planner/simplify/nodes.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Returns a node that equals `gather` and gathers from each part of its table, or nullopt if the
// table is no concat that is worth it.
std::optional<NodeId> GatherByParts(const Nodes& nodes, const Node& gather, const Tactics& tactics,
                                    AddNode add);

}  // namespace halfpipe
