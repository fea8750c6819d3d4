// Fusion: decides which nodes share a kernel.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/step_template.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Returns the steps of a simplified graph, in no particular order, and fills in the buffers and the
// outputs of `plan`, which already has the graph's bindings and literals. Their sizes may be
// placeholders, and their memory stays charged to `meter`.
absl::StatusOr<std::vector<StepTemplate>> Fuse(const Graph& graph, const Tactics& tactics,
                                               Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
