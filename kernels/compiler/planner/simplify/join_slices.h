// Turns the evenly spaced slices of one tensor in a long concat, such as a loop collects, into one
// view.
#pragma once

#include <vector>

#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

// Returns the concat's new operands.
std::vector<NodeId> JoinSlices(const Nodes& nodes, const Node& concat, AddNode add);

}  // namespace halfpipe
