// One entry of the tensor store.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "kernels/base/mutex.h"
#include "server/memory/memory_budget.h"
#include "server/store/charged_tensor.h"
#include "server/store/slab.h"

namespace halfpipe {

// The tensor stored under a name, until it is replaced. The entry lies in a slab, and so do the
// elements of a small tensor. A pointer to it keeps the elements alive, unless it is evictable.
// Thread-safe.
class ResidentTensor : public std::enable_shared_from_this<ResidentTensor> {
 public:
  struct Label {
    absl::string_view name;
    // Unique to each write. Compaction preserves it.
    uint64_t version = 0;
    absl::Duration expiry = absl::InfiniteDuration();  // on the store's clock
  };

  // What an entry costs on top of the tensor that it is made from: its bookkeeping, which keeps
  // empty tensors from filling the memory, and the slab's copy of a small tensor.
  static int64_t OverheadBytes(absl::string_view name, const TensorType& type);

  // `overhead` is a reservation of OverheadBytes().
  static absl::StatusOr<std::shared_ptr<const ResidentTensor>> Make(SlabHeap& heap, Label label,
                                                                    ChargedTensor tensor,
                                                                    Reservation overhead);
  // A copy of the entry in the heap's newest slab. It is charged even if the budget is full.
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> Relocated(SlabHeap& heap,
                                                                  MemoryBudget& budget) const;

  // Use Make(). This is public only for std::allocate_shared().
  ResidentTensor(Label label, ChargedTensor tensor, Reservation overhead, Slab& slab);
  ~ResidentTensor();

  absl::string_view name() const { return label_.name; }
  uint64_t version() const { return label_.version; }
  absl::Duration expiry() const { return label_.expiry; }
  const TensorType& type() const { return type_; }
  const Slab& slab() const { return slab_; }
  // Identifies the memory that it may share with other names. Null for a small tensor, which has a
  // copy of its own.
  const Storage* shareable_storage() const { return shareable_storage_; }
  // What the budget gets back when the entry and its elements are gone.
  int64_t charged_bytes() const { return type_.bytes() + overhead_.bytes(); }

  // Holding the result prevents eviction. Its handle is null if the tensor was evicted already.
  ChargedTensor Read() const;
  // The same with no copy, valid for as long as the entry is. Null if the tensor is evictable.
  const ChargedTensor* pinned() const { return std::get_if<ChargedTensor>(&contents_); }

  // A tensor that is named by its content and has a ttl is a cache: its owner can upload it again.
  bool is_evictable() const { return std::holds_alternative<Evictable>(contents_); }
  // Orders evictable tensors by their last Read().
  uint64_t last_use() const { return last_use_; }
  // These two are for evictable tensors only. A reader is a call or another name that holds any of
  // the elements.
  bool has_reader() const;
  // Takes the elements away, from old snapshots too. The result is null if there is a reader.
  ChargedTensor Evict() const;

 private:
  struct Evictable {
    explicit Evictable(ChargedTensor initial) : tensor(std::move(initial)) {}

    mutable Mutex mutex;
    mutable ChargedTensor tensor ABSL_GUARDED_BY(mutex);
  };
  // A tensor that cannot be evicted never changes, so reading it takes no lock.
  using Contents = std::variant<ChargedTensor, Evictable>;

  static Contents MakeContents(const Label& label, ChargedTensor tensor);

  const Label label_;
  const TensorType type_;
  const Storage* const shareable_storage_;
  const Reservation overhead_;
  Slab& slab_;  // kept alive by this object's allocator
  int64_t slab_bytes_ = 0;
  mutable std::atomic<uint64_t> last_use_;
  const Contents contents_;
};

}  // namespace halfpipe
