// Accounts for the time and memory of one compile, through all its phases.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace halfpipe {

// A callback that can cancel a compile or deny it memory. It is called about once a millisecond,
// and whenever the compile is about to use more than the `bytes` of the previous call. `bytes`
// never decreases. An error ends the compile with that same status, and the guard is not called
// again.
using CompileGuard = std::function<absl::Status(int64_t bytes)>;

// Decides when to call a guard. Time is estimated from rough costs instead of read from a clock, so
// that a given program always calls its guard at the same points.
class CompileMeter {
 public:
  explicit CompileMeter(CompileGuard guard = nullptr) : guard_(std::move(guard)) {}
  CompileMeter(const CompileMeter&) = delete;
  CompileMeter& operator=(const CompileMeter&) = delete;

  // Counts work, and calls the guard if enough time has passed or the memory held has grown. A
  // failure is sticky, so code that cannot return an error may ignore it and let its caller find
  // it.
  absl::Status Spend(int64_t nanoseconds) {
    nanoseconds_left_ -= nanoseconds;
    return nanoseconds_left_ > 0 && held_bytes_ <= allowed_bytes_ ? status_ : AskGuard();
  }
  const absl::Status& status() const { return status_; }

  // Counts memory. The guard sees it at the next Spend(), so call that before a large allocation.
  void Hold(int64_t bytes) { held_bytes_ += bytes; }
  void Release(int64_t bytes) { held_bytes_ -= bytes; }
  int64_t held_bytes() const { return held_bytes_; }

 private:
  absl::Status AskGuard();

  CompileGuard guard_;
  absl::Status status_;
  int64_t nanoseconds_left_ = 0;
  int64_t held_bytes_ = 0;
  int64_t allowed_bytes_ = 0;
};

// Memory that a meter counts for as long as this lives.
class MemoryCharge {
 public:
  explicit MemoryCharge(CompileMeter& meter, int64_t bytes = 0) : meter_(meter) { Add(bytes); }
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge() { meter_.Release(bytes_); }

  // `bytes` may be negative.
  void Add(int64_t bytes) {
    bytes_ += bytes;
    meter_.Hold(bytes);
  }
  CompileMeter& meter() const { return meter_; }

 private:
  CompileMeter& meter_;
  int64_t bytes_ = 0;
};

// What the allocator adds to a block, on average.
inline constexpr int64_t kAllocationOverhead = 24;

template <typename T>
inline constexpr int64_t kBytes = sizeof(T);

// The peak cost of one element in a vector or hash table that grows by doubling. During a resize,
// the old block and the new one both exist.
template <typename T>
inline constexpr int64_t kGrowingBytes = 3 * kBytes<T>;

// The size of a vector's own block, without any memory that its elements point to.
template <typename T>
int64_t HeapBytes(const std::vector<T>& vector) {
  const auto capacity = static_cast<int64_t>(vector.capacity());
  return capacity == 0 ? 0 : capacity * kBytes<T> + kAllocationOverhead;
}

}  // namespace halfpipe
