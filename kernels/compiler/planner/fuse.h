// Decides which nodes share a kernel.
#pragma once

#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Returns the steps of a simplified graph, in no useful order, and fills in the buffers and the
// outputs of `plan`, which already has the graph's bindings and literals. `meter` is left holding
// the memory of all these.
absl::StatusOr<std::vector<Step>> Fuse(const Graph& graph, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
