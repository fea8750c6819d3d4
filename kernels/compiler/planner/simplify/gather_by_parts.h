// Picks a few rows from a large concat without building it, as in `concat([base, tail])[ids]`.
#pragma once

#include <optional>

#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

// For a gather from a concat. Returns an equal node that gathers from each part, or nullopt if that
// would be more work.
std::optional<NodeId> GatherByParts(const Nodes& nodes, const Node& gather, AddNode add);

}  // namespace halfpipe
