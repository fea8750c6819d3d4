// Which of a step's operations a profile blames for its time.
#pragma once

#include <cstdint>

#include "kernels/compiler/planner/fuse/group.h"

namespace halfpipe {

// The Node::position of the group's costliest operation. For a group that only copies, it is that
// of the value that it stores. It depends on no size, so it holds for every plan of a template.
int32_t CostliestPosition(const Group& group);

}  // namespace halfpipe
