// Host memory for tensors and scratch. Large blocks lie on huge pages and are kept for reuse,
// since faulting in a fresh block costs more than most kernels. They can also grow without moving,
// into address space that is reserved behind them. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace halfpipe {

inline constexpr int64_t kCacheLineBytes = 64;

// Uninitialized and aligned to a cache line. RESOURCE_EXHAUSTED if the system refuses.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateBytes(int64_t bytes);

// The same, for memory that is expected to grow: it has room to do so, whatever its size.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateGrowableBytes(int64_t bytes);

// From now on, blocks of 2 MiB or more and growable ones reserve address space to grow into, which
// takes no memory. One that is larger than a sixteenth of `limit_bytes` can grow to that limit,
// unless the process is short of address space.
void AllowGrowthUpTo(int64_t limit_bytes);

// Changes the size of the allocation that starts at `data`, while other threads may read the bytes
// that remain. Shrinking returns the pages to the system. False, with nothing changed, if there is
// no room or the memory is not such a block. One thread at a time may resize an allocation.
bool ResizeInPlace(const std::shared_ptr<std::byte>& data, int64_t bytes);

// Returns `data` as a pointer that AttachTo() takes, wherever the memory came from.
std::shared_ptr<std::byte> Attachable(std::shared_ptr<std::byte> data);

// Whether no other pointer keeps the memory alive. If so, all that their
// holders did with it happens before the return.
bool IsSoleOwner(const std::shared_ptr<std::byte>& data);

// Keeps `token` alive for as long as any copy of `data` is. It counts as a resize for thread
// safety.
void AttachTo(const std::shared_ptr<std::byte>& data, std::shared_ptr<const void> token);

// Caps the freed memory that is kept for reuse, and returns any excess to the system at once.
void LimitIdleMemory(int64_t bytes);

// Returns to the system the freed memory that has gone unused for this long.
void ExpireIdleMemory(double seconds);

// Freed memory that is being kept for reuse.
int64_t IdleMemoryBytes();

}  // namespace halfpipe
