// Orders steps and groups them into stages.
#pragma once

#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Fills in the stages of `plan`, and the lifetimes and cells of its buffers. Only the meter can
// fail it.
absl::Status ArrangeStages(std::vector<Step> steps, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
