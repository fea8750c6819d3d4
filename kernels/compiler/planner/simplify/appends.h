// Recognizes a stored output that starts with the rows of a resident tensor, so that those are
// shared instead of copied.
#pragma once

#include "absl/functional/function_ref.h"
#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

// If the output is `concat([t, new...])` or `t[:n]` for a binding `t` that `is_resident`, sets its
// prefix and leaves it a node for just the new elements.
void SplitAppend(const Nodes& nodes, absl::FunctionRef<bool(int binding)> is_resident, AddNode add,
                 Graph::Output& output);

}  // namespace halfpipe
