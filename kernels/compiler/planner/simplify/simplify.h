// Rewrites a graph into the form that fusion expects. No result changes.
#pragma once

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/planner/storing.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Merges equal nodes, collapses chains of views, turns empty nodes into constants, and moves
// elementwise work on a reshaped product or reduction to before the view, where it can fuse. It
// also splits appends, and gathers and attention over concats. It fails only if the meter does, and
// the graph is then unusable.
absl::Status Simplify(Graph& graph, const Storing& storing, const Tactics& tactics,
                      CompileMeter& meter);

// Empties `nodes` and releases their memory from `meter`. It is metered because a large graph takes
// many milliseconds to free.
absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter);

}  // namespace halfpipe
