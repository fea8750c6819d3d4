#include "kernels/runtime/testing/heap_counter.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace halfpipe {

HeapCounts& ThreadHeapCounts() {
  thread_local HeapCounts counts;
  return counts;
}

}  // namespace halfpipe

// NOLINTBEGIN(cppcoreguidelines-no-malloc): this is the allocator.
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  void* block = std::malloc(std::max<size_t>(bytes, 1));
  halfpipe::HeapCounts& counts = halfpipe::ThreadHeapCounts();
  counts.live_bytes += static_cast<int64_t>(malloc_usable_size(block));
  counts.peak_bytes = std::max(counts.peak_bytes, counts.live_bytes);
  ++counts.allocations;
  return block;
}

void* operator new(size_t bytes) {
  void* block = operator new(bytes, std::nothrow);
  if (block == nullptr) std::abort();
  return block;
}

void operator delete(void* block) noexcept {
  halfpipe::ThreadHeapCounts().live_bytes -= static_cast<int64_t>(malloc_usable_size(block));
  std::free(block);
}

void operator delete(void* block, size_t /*bytes*/) noexcept { operator delete(block); }
// NOLINTEND(cppcoreguidelines-no-malloc)
