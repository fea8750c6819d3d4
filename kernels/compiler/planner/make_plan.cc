#include "kernels/compiler/planner/make_plan.h"

#include <utility>

#include "kernels/compiler/planner/plan_template.h"

namespace halfpipe {

Plan MakePlan(Graph graph, const Tactics& tactics, const Storing& storing) {
  CompileMeter unguarded;
  SizeTrace empty(unguarded);
  return std::move(
      *PlanTemplate::Make(std::move(graph), empty, storing, tactics, unguarded)->base());
}

}  // namespace halfpipe
