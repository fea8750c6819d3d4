// Frees the nodes of a graph that are no longer needed. Both functions fail only if the meter does.
#pragma once

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

// Keeps only the nodes that the outputs depend on. They end up in topological order, and otherwise
// in their own.
absl::Status SortLiveNodes(Graph& graph, CompileMeter& meter);

// Empties `nodes` and releases their memory from `meter`. It is metered because a large graph takes
// many milliseconds to free.
absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter);

}  // namespace halfpipe
