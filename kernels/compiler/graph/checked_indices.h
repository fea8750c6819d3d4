// Bounds checks for indices that reach their table only after arithmetic.
#pragma once

#include "absl/functional/function_ref.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

// Returns integer `indices` of any type as i64, counted from the start of an axis of length
// `limit`. One that is out of range ends the run, as in a gather. `add` appends to `nodes`.
NodeId AddCheckedIndices(const Nodes& nodes, NodeId indices, SymInt limit,
                         absl::FunctionRef<NodeId(Node)> add);

}  // namespace halfpipe
