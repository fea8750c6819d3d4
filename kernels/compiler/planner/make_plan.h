// From a Graph to a Plan.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Drops unused work, fuses the rest and groups it into stages, in time linear in the graph.
Plan MakePlan(Graph graph);
// The same, but fails if the meter's guard stops the compile. On entry `meter` is charged with the
// graph's memory, and on return with the plan's.
absl::StatusOr<Plan> MakePlan(Graph graph, CompileMeter& meter);

}  // namespace halfpipe
