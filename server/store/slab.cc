#include "server/store/slab.h"

#include <algorithm>
#include <utility>

#include "absl/base/config.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/lsan_interface.h>
#endif

namespace halfpipe {
namespace {

// A slab is left alone while it has this many live bytes for each byte of holes. Evacuating a
// fuller one would copy much to gain little.
constexpr int64_t kLiveBytesPerHole = 7;

}  // namespace

void SlabLedger::Add(int64_t slab_bytes, int64_t live_bytes) {
  const MutexLock lock(mutex_);
  slab_bytes_ += slab_bytes;
  live_bytes_ += live_bytes;
  HP_DCHECK(0 <= live_bytes_ && live_bytes_ <= slab_bytes_);
  // Two more slabs are free of charge: the one being filled and the one being evacuated.
  const int64_t tolerated = live_bytes_ / kLiveBytesPerHole + 2 * Slab::kBytes;
  budget_.Resize(charge_, std::max<int64_t>(slab_bytes_ - live_bytes_ - tolerated, 0));
}

int64_t SlabLedger::stranded_bytes() const {
  const MutexLock lock(mutex_);
  return charge_.bytes();
}

Slab::Slab(std::shared_ptr<std::byte> memory, std::shared_ptr<SlabLedger> ledger)
    : memory_(std::move(memory)), ledger_(std::move(ledger)) {
  ledger_->Add(kBytes, 0);
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  // Entries point to the heap, and LeakSanitizer does not look for pointers in a mapping.
  __lsan_register_root_region(memory_.get(), kBytes);
#endif
}

Slab::~Slab() {
  HP_DCHECK(live_bytes_ == 0);
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  __lsan_unregister_root_region(memory_.get(), kBytes);
#endif
  ledger_->Add(-kBytes, 0);
}

std::byte* Slab::Allocate(size_t bytes, size_t alignment) {
  const size_t begin = (end_ + alignment - 1) / alignment * alignment;
  end_ = static_cast<int64_t>(begin + bytes);
  HP_DCHECK(end_ <= kBytes);
  return memory_.get() + begin;
}

absl::string_view Slab::BeginEntry(absl::string_view name) {
  entry_begin_ = end_;
  char* const copy = reinterpret_cast<char*>(Allocate(name.size(), 1));
  return names_.emplace_back(copy, name.copy(copy, name.size()));
}

int64_t Slab::EndEntry() {
  const int64_t bytes = end_ - entry_begin_;
  live_bytes_ += bytes;
  ledger_->Add(0, bytes);
  return bytes;
}

void Slab::Release(int64_t bytes) {
  live_bytes_ -= bytes;
  ledger_->Add(0, -bytes);
}

absl::StatusOr<std::shared_ptr<Slab>> SlabHeap::SlabWithRoom(int64_t bytes) {
  HP_DCHECK(bytes <= Slab::kBytes);
  if (current_ != nullptr && current_->room() >= bytes) return current_;
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, AllocateBytes(Slab::kBytes));
  if (current_ != nullptr) Retire(current_);
  current_ = std::make_shared<Slab>(std::move(memory), ledger_);
  return current_;
}

void SlabHeap::Retire(const std::shared_ptr<Slab>& slab) {
  // Drops freed slabs only when the vector is full, which takes amortized constant time.
  if (retired_.size() == retired_.capacity()) {
    std::erase_if(retired_, [](const auto& each) { return each.expired(); });
    retired_.reserve(2 * retired_.size());
  }
  retired_.push_back(slab);
}

std::shared_ptr<Slab> SlabHeap::TakeSparsest() {
  int64_t least_bytes = Slab::kBytes / (kLiveBytesPerHole + 1) * kLiveBytesPerHole;
  std::weak_ptr<Slab>* place = nullptr;
  std::shared_ptr<Slab> sparsest;
  for (std::weak_ptr<Slab>& each : retired_) {
    std::shared_ptr<Slab> slab = each.lock();
    if (slab == nullptr || slab->live_bytes() > least_bytes) continue;
    least_bytes = slab->live_bytes();
    place = &each;
    sparsest = std::move(slab);
  }
  if (place != nullptr) place->reset();
  return sparsest;
}

}  // namespace halfpipe
