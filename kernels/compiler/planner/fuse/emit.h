// From a finished Group to a step.
#pragma once

#include <vector>

#include "kernels/compiler/planner/fuse/group.h"
#include "kernels/compiler/planner/step_template.h"

namespace halfpipe {

// Every term must be defined. Each size that can still vary becomes a placeholder.
StepTemplate EmitStep(const Group& group, const std::vector<Buffer>& buffers);

}  // namespace halfpipe
