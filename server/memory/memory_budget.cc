#include "server/memory/memory_budget.h"

#include <malloc.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/tensor/memory.h"
#include "server/memory/byte_size.h"
#include "server/memory/host_limits.h"

namespace halfpipe {
namespace {

constexpr int64_t kMostIdleBytes = 2 * kGiB;
// The limit on idle memory moves in steps, so that small calls seldom take a lock to change it.
constexpr int64_t kIdleStepBytes = 2 * kMiB;
// The resident set is measured each time that this much has been reserved.
constexpr int64_t kWorthTrimmingBytes = 16 * kMiB;

}  // namespace

Reservation::~Reservation() {
  if (bytes_ > 0) budget_->Release(bytes_);
}

Reservation Reservation::Split(int64_t bytes) {
  HP_DCHECK(bytes >= 0);
  bytes = std::min(bytes, bytes_);
  bytes_ -= bytes;
  return {budget_, bytes};
}

void Reservation::Join(Reservation other) {
  if (budget_ == nullptr) budget_ = other.budget_;
  HP_DCHECK(other.budget_ == nullptr || other.budget_ == budget_);
  bytes_ += std::exchange(other.bytes_, 0);
}

MemoryBudget::MemoryBudget(int64_t limit_bytes) : limit_(limit_bytes) {
  AllowGrowthUpTo(limit_);
  FitIdleMemory();
}

void MemoryBudget::SetReclaimer(Reclaimer reclaimer) {
  const MutexLock lock(reclaim_mutex_);
  reclaimer_ = std::move(reclaimer);
}

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, absl::string_view what,
                                                  int64_t overdraft) {
  const int64_t needed = bytes - overdraft;
  int64_t used = used_;
  while (bytes > 0 &&
         (needed > limit_ - used || !used_.compare_exchange_weak(used, used + bytes))) {
    if (!MakeRoom(needed)) {
      return absl::ResourceExhaustedError(
          absl::StrCat(what, " needs ", FormatBytes(std::max(bytes, needed)),
                       " of memory, but only ", FormatBytes(free_bytes()), " of the ",
                       FormatBytes(limit_), " that --memory_limit allows is free"));
    }
    used = used_;
  }
  FitIdleMemory();
  TrimHeapFor(bytes);
  return Reservation(this, bytes);
}

Reservation MemoryBudget::Overdraw(int64_t bytes) {
  HP_DCHECK(bytes >= 0);
  used_ += bytes;
  FitIdleMemory();
  return {this, bytes};
}

void MemoryBudget::Resize(Reservation& charge, int64_t bytes) {
  const int64_t change = bytes - charge.bytes();
  if (change > 0) charge.Join(Overdraw(change));
  if (change < 0) charge.Split(-change);
}

bool MemoryBudget::MakeRoom(int64_t bytes) {
  if (bytes <= limit_ - used_) return true;
  const MutexLock lock(reclaim_mutex_);
  while (true) {
    const int64_t shortfall = bytes - (limit_ - used_);
    if (shortfall <= 0) return true;
    if (!reclaimer_ || !reclaimer_(shortfall)) return false;
  }
}

// malloc keeps the pages of freed small tensors. A large tensor is mapped separately and cannot
// reuse them, so they are returned to the system first if the process would exceed its limit.
void MemoryBudget::TrimHeapFor(int64_t bytes) {
  // A smaller tensor comes from malloc, and does reuse those pages.
  if (bytes < kMiB) return;
  if (reserved_since_trim_.fetch_add(bytes) + bytes < kWorthTrimmingBytes) return;
  reserved_since_trim_ = 0;
  if (ResidentSetBytes() - IdleMemoryBytes() + bytes > limit_) malloc_trim(0);
}

void MemoryBudget::Release(int64_t bytes) {
  const int64_t used = used_ -= bytes;
  HP_DCHECK(used >= 0);
  FitIdleMemory();
}

int64_t MemoryBudget::IdleAllowance() const {
  return std::min({limit_ - used_, limit_ / 4, kMostIdleBytes}) / kIdleStepBytes * kIdleStepBytes;
}

void MemoryBudget::FitIdleMemory() {
  while (IdleAllowance() != idle_limit_copy_) {
    const MutexLock lock(idle_mutex_);
    const int64_t allowance = IdleAllowance();
    if (allowance == idle_limit_) continue;  // another thread has just set it
    idle_limit_ = allowance;
    idle_limit_copy_ = allowance;
    LimitIdleMemory(allowance);
  }
}

}  // namespace halfpipe
