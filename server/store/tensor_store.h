// The resident tensors: immutable tensors that the server keeps by name between calls.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "kernels/base/mutex.h"
#include "server/memory/memory_budget.h"
#include "server/store/eviction_order.h"
#include "server/store/index_holes.h"
#include "server/store/name_tree.h"
#include "server/store/resident_tensor.h"
#include "server/store/slab.h"
#include "server/store/snapshot.h"

namespace halfpipe {

// When the budget is short, the store compacts its slabs, and then evicts tensors, but only those
// that are a cache (see ResidentTensor::is_evictable()). Thread-safe.
class TensorStore {
 public:
  // The time since some fixed moment.
  using Clock = std::function<absl::Duration()>;
  struct Write {
    std::string name;
    ChargedTensor tensor;
    // A reservation of ResidentTensor::OverheadBytes().
    Reservation overhead;
    // If set, the write is a compare-and-swap: the name must still hold this version.
    std::optional<uint64_t> expected_version;
  };

  // `budget` must outlive the store, which becomes its one reclaimer. Only Preload() can set a name
  // that equals one of `read_only_prefixes`, or is a dotted descendant or ancestor of one.
  explicit TensorStore(MemoryBudget& budget, std::vector<std::string> read_only_prefixes = {},
                       Clock clock = SteadyTime);
  ~TensorStore();

  Snapshot snapshot();
  int64_t size() const;
  int64_t evictions() const { return evictions_; }
  // The time on the clock of ResidentTensor::expiry().
  absl::Duration now() const { return clock_(); }

  // Whether more than one name holds a version of the storage.
  bool IsShared(const Storage* storage) const;

  // Whether a call may store under `name`. The caller must verify a content name itself.
  absl::Status CheckWritable(absl::string_view name) const;
  // ABORTED unless `name` holds this version.
  absl::Status CheckVersion(absl::string_view name, uint64_t version);
  // Makes all the writes or none. Their names must be distinct and writable. ABORTED if a name no
  // longer holds its expected version.
  absl::Status Commit(std::vector<Write> writes, absl::Duration ttl = absl::InfiniteDuration());
  // Stores a tensor at start-up. The name must be new, and may be read-only.
  absl::Status Preload(Write write);
  // Removes the names and, unless `prefix` is empty, every name that is at or under it, all in one
  // change. Returns how many existed. If one of those is read-only, removes none.
  absl::StatusOr<int> Erase(const std::vector<absl::string_view>& names,
                            absl::string_view prefix = "");
  // Frees the tensors that have outlived their ttl. New snapshots omit them even without this.
  void Expire();
  // Evacuates one sparse slab, if the budget is being charged for holes. Returns whether it did.
  bool Compact();

 private:
  class Transaction;
  static absl::Duration SteadyTime();
  absl::Status CheckNotReadOnly(absl::string_view name) const;
  bool Reclaim(int64_t shortfall);
  bool Evict(int64_t shortfall);

  absl::Status CheckVersionLocked(absl::string_view name, uint64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Changes no name yet, so that a failure leaves the store as it was.
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> MakeEntry(Write& write,
                                                                  absl::Duration expiry)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The entries that these displace are freed by `transaction`, after it unlocks.
  void Put(Transaction& transaction, const std::shared_ptr<const ResidentTensor>& resident)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Remove(Transaction& transaction, absl::string_view name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveExpired(Transaction& transaction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the name's entry out of every index but the tree. Returns false if there is none.
  bool Unlist(Transaction& transaction, absl::string_view name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  MemoryBudget& budget_;
  const std::vector<std::string> read_only_prefixes_;
  const Clock clock_;
  std::atomic<int64_t> evictions_ = 0;
  const std::shared_ptr<SlabLedger> ledger_ = std::make_shared<SlabLedger>(budget_);

  mutable Mutex mutex_;
  SlabHeap heap_ ABSL_GUARDED_BY(mutex_){ledger_};
  NameTree<ResidentTensor> tree_ ABSL_GUARDED_BY(mutex_);
  // Every change to `tree_` must be logged, even an entry's move to another slab: readers keep
  // plain pointers to the entries of names that the log does not mention.
  ChangeLog log_ ABSL_GUARDED_BY(mutex_);
  int64_t size_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_version_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<std::pair<absl::Duration, const ResidentTensor*>> expiries_ ABSL_GUARDED_BY(mutex_);
  std::map<const Storage*, int64_t> name_counts_ ABSL_GUARDED_BY(mutex_);
  EvictionOrder evictable_ ABSL_GUARDED_BY(mutex_);
  IndexHoles index_holes_ ABSL_GUARDED_BY(mutex_){budget_};
};

}  // namespace halfpipe
