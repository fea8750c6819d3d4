// The one limit on the host memory that resident tensors and calls hold.
#pragma once

#include <atomic>
#include <cstdint>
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
  explicit MemoryBudget(int64_t limit_bytes);

  // Never waits. RESOURCE_EXHAUSTED, with a message that starts with `what`, if it does not fit.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, absl::string_view what);

  int64_t limit_bytes() const { return limit_; }
  int64_t used_bytes() const { return used_; }

 private:
  friend class Reservation;
  void Release(int64_t bytes);
  int64_t IdleAllowance() const;
  void FitIdleMemory();

  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
  std::mutex idle_mutex_;
  std::atomic<int64_t> idle_allowance_ = -1;
};

}  // namespace halfpipe
