// Several calls of one plan as one, so that they share each pass over their weights.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Runs `plan` for `count` calls. The bindings that are not `shared`, and all outputs, get a new
// first axis of that size. Each output of `plan` must be computed.
Plan StackPlan(const Plan& plan, const std::vector<bool>& shared, int64_t count);

}  // namespace halfpipe
