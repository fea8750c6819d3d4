// Orders steps and groups them into stages.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/cuts.h"

namespace halfpipe {

// The first two functions fail only if the meter does.

// The indices of the plan's own steps, in the order in which to run them.
absl::StatusOr<std::vector<int>> RunningOrder(const Plan& plan, CompileMeter& meter);

// Fills in the stages of `plan`, and the readers, live ranges and cells of its buffers. `steps` are
// in running order. Tests lower `light_row_bytes`, to get several stages from small tensors.
absl::Status ArrangeStages(StepSpan steps, Plan& plan, CompileMeter& meter,
                           int64_t light_row_bytes = 1 << 20);

// Whether ArrangeStages() treats two versions of a step alike, as it does if they differ only in
// how they read bindings and literals.
bool StagesAlike(const Step& a, const Step& b, const std::vector<Buffer>& buffers);

}  // namespace halfpipe
