// Orders steps and groups them into stages.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/cuts.h"

namespace halfpipe {

// Both functions fail only if the meter does.

// The indices of the plan's own steps, in the order in which to run them.
absl::StatusOr<std::vector<int>> RunningOrder(const Plan& plan, CompileMeter& meter);

// Fills in the stages of `plan`, and the readers, live ranges and cells of its buffers. `steps` are
// in running order.
absl::Status ArrangeStages(StepSpan steps, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
