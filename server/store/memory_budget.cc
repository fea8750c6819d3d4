#include "server/store/memory_budget.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/tensor/memory.h"
#include "server/store/byte_size.h"

namespace halfpipe {
namespace {

constexpr int64_t kMostIdleBytes = 2 * kGiB;
// The allowance moves in steps, so that small calls seldom take a lock to change it.
constexpr int64_t kIdleStepBytes = 2 * kMiB;

}  // namespace

Reservation::~Reservation() {
  if (bytes_ > 0) budget_->Release(bytes_);
}

Reservation Reservation::Split(int64_t bytes) {
  bytes = std::min(bytes, bytes_);
  bytes_ -= bytes;
  return {budget_, bytes};
}

void Reservation::Join(Reservation other) {
  if (budget_ == nullptr) budget_ = other.budget_;
  bytes_ += std::exchange(other.bytes_, 0);
}

MemoryBudget::MemoryBudget(int64_t limit_bytes) : limit_(limit_bytes) { FitIdleMemory(); }

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, absl::string_view what) {
  int64_t used = used_;
  do {
    if (bytes > limit_ - used) {
      return absl::ResourceExhaustedError(absl::StrCat(
          what, " needs ", FormatBytes(bytes), " of memory, but only ", FormatBytes(limit_ - used),
          " of the ", FormatBytes(limit_), " that --memory_limit allows is free"));
    }
  } while (!used_.compare_exchange_weak(used, used + bytes));
  FitIdleMemory();
  return Reservation(this, bytes);
}

void MemoryBudget::Release(int64_t bytes) {
  used_ -= bytes;
  FitIdleMemory();
}

int64_t MemoryBudget::IdleAllowance() const {
  return std::min({limit_ - used_, limit_ / 4, kMostIdleBytes}) / kIdleStepBytes * kIdleStepBytes;
}

void MemoryBudget::FitIdleMemory() {
  while (IdleAllowance() != idle_allowance_) {
    const std::lock_guard lock(idle_mutex_);
    idle_allowance_ = IdleAllowance();
    LimitIdleMemory(idle_allowance_);
  }
}

}  // namespace halfpipe
