// The one limit on the host memory that resident tensors and calls hold.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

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

// Also keeps the process's cache of freed blocks within what is not reserved, so the cache gives
// way before a call is refused. Thread-safe; outlives its reservations.
class MemoryBudget {
 public:
  // Frees some of `shortfall` bytes, or returns false if it cannot help. It calls neither Reserve()
  // nor MakeRoom().
  using Reclaimer = std::function<bool(int64_t shortfall)>;

  explicit MemoryBudget(int64_t limit_bytes);

  void SetReclaimer(Reclaimer reclaimer);

  // Reclaims memory if it must, but never waits for a call to release any. RESOURCE_EXHAUSTED, with
  // a message that starts with `what`, if it does not fit within the limit plus `overdraft`.
  // A negative overdraft is room that must stay free.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, absl::string_view what, int64_t overdraft = 0);
  // For memory that is in use already, so that there is no refusing it.
  Reservation Overdraw(int64_t bytes);
  // Shrinks `charge` to `bytes`, or grows it as Overdraw() would.
  void Resize(Reservation& charge, int64_t bytes);
  // Whether `bytes` are free, after reclaiming what that takes. Reserves nothing.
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
  std::mutex reclaim_mutex_;  // guards `reclaimer_`, and is held while it runs
  Reclaimer reclaimer_;
  std::mutex idle_mutex_;
  std::atomic<int64_t> idle_allowance_ = -1;
};

}  // namespace halfpipe
