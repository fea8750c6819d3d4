// Orders steps and groups them into stages.
#pragma once

#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Fills in the stages of `plan`, and the readers, live ranges and cells of its buffers. It fails
// only if the meter does.
absl::Status ArrangeStages(std::vector<Step> steps, Plan& plan, CompileMeter& meter);

}  // namespace halfpipe
