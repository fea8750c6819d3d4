// ResidentTensor tensors: immutable, and by name.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/memory/memory_budget.h"
#include "server/store/eviction_order.h"
#include "server/store/index_holes.h"
#include "server/store/name_tree.h"
#include "server/store/resident_tensor.h"
#include "server/store/slab.h"
#include "server/store/snapshot.h"

namespace halfpipe {

// When the budget is short, the store compacts its slabs, and then evicts the tensors that are a
// cache. It never evicts any other. Thread-safe.
class TensorStore {
 public:
  // The time since some fixed moment.
  using Clock = std::function<absl::Duration()>;
  struct Write {
    std::string name;
    ChargedTensor tensor;
    // Of ResidentTensor::OverheadBytes().
    Reservation overhead;
    // If set, the name must still hold this version.
    std::optional<uint64_t> expected_version;
  };

  // `budget` outlives it, and has no other store. The names at, under or above
  // `read_only_prefixes` can be set by Preload() alone.
  explicit TensorStore(MemoryBudget& budget, std::vector<std::string> read_only_prefixes = {},
                       Clock clock = SteadyTime);
  ~TensorStore();

  Snapshot snapshot();
  int64_t size() const;
  int64_t evictions() const { return evictions_; }

  // Whether a call may store under `name`. Content names are the caller's to verify.
  absl::Status CheckWritable(absl::string_view name) const;
  // Makes all the writes, whose names are distinct and writable, or none. ABORTED if a name has
  // changed.
  absl::Status Commit(std::vector<Write> writes, absl::Duration ttl = absl::InfiniteDuration());
  // Sets a name that is new.
  absl::Status Preload(Write write);
  // Returns how many of them there were. If one is read-only, removes none.
  absl::StatusOr<int> Erase(const std::vector<absl::string_view>& names);
  // Frees what has outlived its ttl. No method shows such a tensor, called or not.
  void Expire();
  // Evacuates one sparse slab, if the budget is being charged for holes. Returns whether it did.
  bool Compact();

 private:
  class Transaction;
  static absl::Duration SteadyTime();
  absl::Status CheckNotReadOnly(absl::string_view name) const;
  bool Reclaim(int64_t shortfall);
  bool Evict(int64_t shortfall);

  MemoryBudget& budget_;
  const std::vector<std::string> read_only_prefixes_;
  const Clock clock_;
  std::atomic<int64_t> evictions_ = 0;

  mutable std::mutex mutex_;  // guards all below
  SlabHeap heap_;
  NameTree<ResidentTensor> tree_;
  int64_t size_ = 0;
  uint64_t last_version_ = 0;
  std::set<std::pair<absl::Duration, const ResidentTensor*>> expiries_;
  EvictionOrder evictable_;
  IndexHoles index_holes_{budget_};
};

}  // namespace halfpipe
