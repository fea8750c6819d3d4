// From a Graph to a Plan.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Drops unused work, fuses the rest and groups it into stages, in time linear in the graph.
Plan MakePlan(Graph graph);
// The same, or the error of the meter's guard. `meter` holds the graph's memory, and is left
// holding the plan's.
absl::StatusOr<Plan> MakePlan(Graph graph, CompileMeter& meter);

}  // namespace halfpipe
