// One entry of the tensor store.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "kernels/runtime/tensor_handle.h"
#include "server/memory/memory_budget.h"
#include "server/store/slab.h"

namespace halfpipe {

// A tensor and what its elements cost. Tensors that share their elements share one charge, which
// ends when the last name or call lets go of it.
struct ChargedTensor {
  std::shared_ptr<const Reservation> charge;
  TensorHandle handle;
};

// A name's tensor, until it is replaced. It lies in a slab, with its elements if they are few.
// Whoever points to it pins the tensor, unless that is evictable. Thread-safe.
class ResidentTensor {
 public:
  struct Label {
    absl::string_view name;
    // Differs for every store, and stays when the entry is moved.
    uint64_t version = 0;
    absl::Duration expiry = absl::InfiniteDuration();  // on the store's clock
  };

  // What an entry costs beside the charge of the tensor that it is made from: its bookkeeping, so
  // that empty tensors cannot fill the memory, and a small tensor's copy.
  static int64_t OverheadBytes(absl::string_view name, const TensorType& type);

  // `overhead` has OverheadBytes(). The caller holds the lock that guards `heap`.
  static absl::StatusOr<std::shared_ptr<const ResidentTensor>> Make(SlabHeap& heap, Label label,
                                                                    ChargedTensor tensor,
                                                                    Reservation overhead);
  // The same entry in the heap's newest slab. The copy is charged even if the budget is full.
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> Relocated(SlabHeap& heap,
                                                                  MemoryBudget& budget) const;

  // For Make() alone.
  ResidentTensor(Label label, ChargedTensor tensor, Reservation overhead, Slab& slab);
  ~ResidentTensor();

  absl::string_view name() const { return label_.name; }
  uint64_t version() const { return label_.version; }
  absl::Duration expiry() const { return label_.expiry; }
  const TensorType& type() const { return type_; }
  const Slab& slab() const { return slab_; }
  // What the budget gets back when the entry and its elements are gone.
  int64_t charged_bytes() const { return type_.bytes() + overhead_.bytes(); }

  // Whoever keeps the result is a reader. It is null if the tensor was evicted.
  ChargedTensor Read() const;

  // A tensor that is named by its content and has a ttl is a cache: its owner can upload it again.
  bool is_evictable() const { return is_evictable_; }
  // Orders evictable tensors by their last Read().
  uint64_t last_use() const { return last_use_; }
  // Whether a call or another name holds the elements.
  bool has_reader() const;
  // Takes the elements away, from old snapshots too. The result is null if there is a reader.
  ChargedTensor Evict() const;

 private:
  const Label label_;
  const TensorType type_;
  const bool is_evictable_;
  const Reservation overhead_;
  Slab& slab_;  // kept alive by this object's allocator
  int64_t slab_bytes_ = 0;
  mutable std::atomic<uint64_t> last_use_;
  mutable std::mutex mutex_;  // guards `tensor_`
  mutable ChargedTensor tensor_;
};

}  // namespace halfpipe
