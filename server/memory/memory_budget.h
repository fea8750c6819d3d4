// The one limit on the host memory that resident tensors and calls hold.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

class MemoryBudget;

// Bytes of a budget, which it gives back when it is destroyed.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Reservation();

  int64_t bytes() const { return bytes_; }
  // Moves `bytes`, at most all that there are, into a reservation of their own.
  Reservation Split(int64_t bytes);
  // Takes over the bytes of another reservation of the same budget.
  void Join(Reservation other);

 private:
  friend class MemoryBudget;
  Reservation(MemoryBudget* budget, int64_t bytes) : budget_(budget), bytes_(bytes) {}

  MemoryBudget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

// Admission control for memory. It also limits the process's cache of freed blocks (idle memory) to
// what is not reserved, so that cache never causes a refusal. Thread-safe. It must outlive its
// reservations.
class MemoryBudget {
 public:
  // Frees some of `shortfall` bytes, or returns false if it cannot help. It must not call Reserve()
  // or MakeRoom(), which would deadlock.
  using Reclaimer = std::function<bool(int64_t shortfall)>;

  explicit MemoryBudget(int64_t limit_bytes);

  void SetReclaimer(Reclaimer reclaimer);

  // Reclaims memory if it must, but never waits for a call to release any. RESOURCE_EXHAUSTED, with
  // a message that starts with `what`, if it does not fit within the limit plus `overdraft`.
  // A negative overdraft is room that must stay free.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, absl::string_view what, int64_t overdraft = 0);
  // Reserves even beyond the limit. It is for memory that is in use already, or cannot be refused.
  Reservation Overdraw(int64_t bytes);
  // Shrinks `charge` to `bytes`, or grows it as Overdraw() would.
  void Resize(Reservation& charge, int64_t bytes);
  // Reclaims memory until `bytes` are free, and returns whether they are. Reserves nothing.
  bool MakeRoom(int64_t bytes);

  int64_t limit_bytes() const { return limit_; }
  int64_t used_bytes() const { return used_; }
  int64_t free_bytes() const { return std::max<int64_t>(limit_ - used_, 0); }

 private:
  friend class Reservation;
  void Release(int64_t bytes);
  int64_t IdleAllowance() const;
  void FitIdleMemory();
  void TrimHeapFor(int64_t bytes);

  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> reserved_since_trim_ = 0;

  Mutex reclaim_mutex_;  // held while the reclaimer runs
  Reclaimer reclaimer_ ABSL_GUARDED_BY(reclaim_mutex_);

  Mutex idle_mutex_;
  // The last limit given to LimitIdleMemory(), and a copy to compare with before taking the lock.
  int64_t idle_limit_ ABSL_GUARDED_BY(idle_mutex_) = -1;
  std::atomic<int64_t> idle_limit_copy_ = -1;
};

}  // namespace halfpipe
