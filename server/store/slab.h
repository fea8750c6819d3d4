// Memory for the store's entries, which can be compacted.
//
// An allocator returns a page to the system only when all of it is free. If small tensors lay on
// the heap, deleting most of them would free budget but no memory. So entries are laid end to end
// in slabs, and the store copies the survivors out of a slab that has become sparse.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"
#include "server/memory/memory_budget.h"

namespace halfpipe {

// Charges the budget for the holes that deleted entries leave in a store's slabs, beyond the few
// that are not worth compacting. Thread-safe.
class SlabLedger {
 public:
  explicit SlabLedger(MemoryBudget& budget) : budget_(budget) {}

  // Records a change in the slabs' total size, and in the part of it that entries use.
  void Add(int64_t slab_bytes, int64_t live_bytes);
  // What the budget is charged for holes. Evacuating sparse slabs brings it back to 0.
  int64_t stranded_bytes() const;

 private:
  MemoryBudget& budget_;
  mutable Mutex mutex_;
  int64_t slab_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Reservation charge_ ABSL_GUARDED_BY(mutex_);
};

// A bump allocator. Its bytes are never reused; it is freed when nothing points into it.
// Release() and live_bytes() are thread-safe. The other methods need the store's lock.
class Slab {
 public:
  static constexpr int64_t kBytes = int64_t{1} << 20;

  Slab(std::shared_ptr<std::byte> memory, std::shared_ptr<SlabLedger> ledger);
  ~Slab();

  // The bytes and their padding must fit in room().
  std::byte* Allocate(size_t bytes, size_t alignment);
  // Begins an entry with a copy of its name, which is valid for as long as the slab.
  absl::string_view BeginEntry(absl::string_view name);
  // Returns the bytes allocated since BeginEntry(). They count as live until they are released.
  int64_t EndEntry();
  void Release(int64_t bytes);

  int64_t room() const { return kBytes - end_; }
  int64_t live_bytes() const { return live_bytes_; }
  // The names of all entries that were ever put here, including those deleted since.
  const std::vector<absl::string_view>& names() const { return names_; }

 private:
  const std::shared_ptr<std::byte> memory_;
  const std::shared_ptr<SlabLedger> ledger_;
  int64_t end_ = 0;
  int64_t entry_begin_ = 0;
  std::atomic<int64_t> live_bytes_ = 0;
  std::vector<absl::string_view> names_;
};

// For std::allocate_shared(). The object then keeps its slab alive.
template <typename T>
struct SlabAllocator {
  using value_type = T;

  explicit SlabAllocator(std::shared_ptr<Slab> from) : slab(std::move(from)) {}
  template <typename Other>
  explicit SlabAllocator(const SlabAllocator<Other>& other) : slab(other.slab) {}

  T* allocate(size_t count) {
    return reinterpret_cast<T*>(slab->Allocate(count * sizeof(T), alignof(T)));
  }
  void deallocate(T* /*objects*/, size_t /*count*/) {}
  bool operator==(const SlabAllocator&) const = default;

  std::shared_ptr<Slab> slab;
};

// The slabs of one store. Not thread-safe.
class SlabHeap {
 public:
  explicit SlabHeap(std::shared_ptr<SlabLedger> ledger) : ledger_(std::move(ledger)) {}

  absl::StatusOr<std::shared_ptr<Slab>> SlabWithRoom(int64_t bytes);
  // The slab that is most worth evacuating, or null. It is not returned again, unless it is given
  // back with Retire().
  std::shared_ptr<Slab> TakeSparsest();
  // Makes a slab that takes no more entries a candidate for TakeSparsest().
  void Retire(const std::shared_ptr<Slab>& slab);

 private:
  const std::shared_ptr<SlabLedger> ledger_;
  std::shared_ptr<Slab> current_;
  std::vector<std::weak_ptr<Slab>> retired_;
};

}  // namespace halfpipe
