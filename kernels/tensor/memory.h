// Host memory for tensors and scratch. Large blocks lie on huge pages and are kept for reuse,
// since faulting in a fresh block costs more than most kernels. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace halfpipe {

inline constexpr int64_t kCacheLineBytes = 64;

// Uninitialized and aligned to a cache line. RESOURCE_EXHAUSTED if the system refuses.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateBytes(int64_t bytes);

// Caps the freed memory that is kept for reuse, and returns any excess to the system at once.
void LimitIdleMemory(int64_t bytes);

// Returns to the system the freed memory that has gone unused for this long.
void ExpireIdleMemory(double seconds);

// Freed memory that is being kept for reuse.
int64_t IdleMemoryBytes();

}  // namespace halfpipe
