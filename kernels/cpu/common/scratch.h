// Memory that a tile needs only while it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {

// A row pitch of at least `floats` that is an odd number of cache lines, so that successive rows
// fall in different cache sets and do not evict each other.
constexpr int64_t OddLinesOf(int64_t floats) {
  constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
  return (DivideUp(floats, kLineFloats) | 1) * kLineFloats;
}

// A buffer that only grows, so callers must bound their requests. Meant to be thread_local, so that
// it stays in its core's cache.
class Scratch {
 public:
  // Uninitialized, aligned to a cache line, and valid until the next call.
  template <typename T>
  absl::StatusOr<T*> Get(int64_t count) {
    // Whole cache lines, to avoid false sharing with the allocation that follows.
    const int64_t bytes = RoundUp(count * static_cast<int64_t>(sizeof(T)), kCacheLineBytes);
    if (bytes > capacity_) {
      HP_ASSIGN_OR_RETURN(data_, AllocateBytes(bytes));
      capacity_ = bytes;
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  std::shared_ptr<std::byte> data_;
  int64_t capacity_ = 0;
};

}  // namespace halfpipe::cpu
