// Fusion: decides which nodes share a kernel.
#pragma once

#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Returns the steps of a simplified graph, in no particular order, and fills in the buffers and the
// outputs of `plan`, which already has the graph's bindings and literals. Their memory stays
// charged to `meter`.
absl::StatusOr<std::vector<Step>> Fuse(const Graph& graph, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
