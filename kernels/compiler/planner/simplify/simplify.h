// Rewrites a graph into the form that fusion expects. No result changes.
#pragma once

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/planner/storing.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Merges equal nodes, collapses chains of views, turns empty nodes into constants, and moves
// elementwise work on a reshaped product or reduction to before the view, where it can fuse. It
// splits appends, and gathers and attention over concats. It moves slices and gathers towards the
// loads, and cuts sums over large computed values into blocks. It fails only if the meter does, and
// the graph is then unusable.
absl::Status Simplify(Graph& graph, const Storing& storing, const Tactics& tactics,
                      CompileMeter& meter);

}  // namespace halfpipe
