// From a Graph with fixed sizes to a Plan, for callers that keep no cache.
#pragma once

#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/storing.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

Plan MakePlan(Graph graph, const Tactics& tactics = {}, const Storing& storing = {});

}  // namespace halfpipe
