// Counts what the calling thread allocates. Using it replaces the program's operator new.
#pragma once

#include <cstdint>

namespace halfpipe {

struct HeapCounts {
  int64_t live_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t allocations = 0;
};

// The caller may reset any of them.
HeapCounts& ThreadHeapCounts();

}  // namespace halfpipe
