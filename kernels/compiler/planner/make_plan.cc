#include "kernels/compiler/planner/make_plan.h"

#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/fuse.h"
#include "kernels/compiler/planner/simplify.h"
#include "kernels/compiler/planner/stages.h"

namespace halfpipe {

Plan MakePlan(Graph graph) {
  CompileMeter unguarded;
  return *MakePlan(std::move(graph), unguarded);
}

absl::StatusOr<Plan> MakePlan(Graph graph, CompileMeter& meter) {
  HP_RETURN_IF_ERROR(Simplify(graph, meter));
  Plan plan{.bindings = std::move(graph.bindings), .literals = std::move(graph.literals)};
  HP_ASSIGN_OR_RETURN(std::vector<Step> steps, Fuse(graph, plan, meter));
  HP_RETURN_IF_ERROR(FreeNodes(graph.nodes, meter));
  HP_RETURN_IF_ERROR(ArrangeStages(std::move(steps), plan, meter));
  return plan;
}

}  // namespace halfpipe
