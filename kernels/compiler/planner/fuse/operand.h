// The memory that a step under construction reads and writes.
#pragma once

#include <vector>

#include "kernels/compiler/plan/loop_nest.h"
#include "kernels/compiler/planner/simplify/sources.h"

namespace halfpipe {

// An Access with symbolic sizes.
struct SymAccess {
  BufferId buffer = kNoBuffer;
  SymLayout layout;
  SymInt gathered_size = 1;
  SymInt gathered_stride = 0;
};

// A value that a step reads from memory. Its layouts are over the group's index space, followed by
// any axes that only the operand has, such as a product's K.
struct Operand : Parts {
  std::vector<BufferId> buffers;  // of each part

  int64_t heap_bytes() const { return HeapBytes(parts) + HeapBytes(buffers); }
};

}  // namespace halfpipe
