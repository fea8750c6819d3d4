// The memory that a step reads and writes, whatever its kind.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/compiler/plan/step.h"

namespace halfpipe {

// Distinct elements of a buffer. The strides are positive and descending, and neighbouring axes are
// merged where they can be, so elements that are consecutive in any order make one axis.
struct StridedElements {
  BufferId buffer = kNoBuffer;
  Shape shape;  // it has at least one axis
  Layout layout;
};

// Every element that rows `begin` to `end` of the step write, exactly once.
std::vector<StridedElements> WritesOf(const Step& step, int64_t begin, int64_t end);

// The bytes that the step writes, and the distinct bytes that it reads. A gather counts as if its
// indices were distinct, and an operand of attention or of a convolution from end to end.
int64_t BytesReadAndWritten(const Step& step, std::span<const Buffer> buffers);

}  // namespace halfpipe
