// Orders steps and groups them into stages.
#pragma once

#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Fills in the stages of `plan`, and for its buffers who reads them, their lifetimes and their
// cells. Only the meter can fail it.
absl::Status ArrangeStages(std::vector<Step> steps, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
