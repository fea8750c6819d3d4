// Coalesces several calls of one plan into one, so that they share each pass over the weights.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Returns a plan that does the work of `plan` for `count` calls. The bindings that are not
// `shared`, and all outputs, get a new first axis of that size. Each output of `plan` must be a
// computed buffer, with no prefix.
Plan StackPlan(const Plan& plan, const std::vector<bool>& shared, int64_t count);

}  // namespace halfpipe
