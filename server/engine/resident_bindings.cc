#include "server/engine/resident_bindings.h"

#include <algorithm>

#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/compiler/expand/change_log.h"

namespace halfpipe {
namespace {

class EntryCache {
 public:
  struct Slot {
    // What the name held in every revision from `since` to the cache's own, or else null. It owns
    // nothing, so it may be followed only by whoever holds a snapshot of one of those revisions.
    const ResidentTensor* entry = nullptr;
    uint64_t since = 0;
    int binding = 0;
    ChangeLog::NameHash name = 0;
  };

  explicit EntryCache(const std::vector<Binding>& bindings) : bindings_(bindings) {
    slots_.reserve(std::ranges::count_if(bindings, &Binding::resident));
    for (int index = 0; index < std::ssize(bindings); ++index) {
      if (!bindings[index].resident) continue;
      slots_.push_back({.binding = index, .name = ChangeLog::HashOf(bindings[index].name)});
    }
  }

  // By binding. Null for an input, and for a name that has changed since the snapshot was taken.
  std::vector<const ResidentTensor*> EntriesIn(const Snapshot& snapshot) const {
    const ChangeLog& log = *snapshot.change_log();
    std::vector<const ResidentTensor*> entries(bindings_.size());
    const MutexLock lock(mutex_);
    if (log.revision() > revision_) {
      const ChangeLog::Changes changes = log.Since(revision_);
      for (Slot& slot : slots_) {
        if (changes.MayInclude(slot.name)) slot.entry = nullptr;
      }
      revision_ = log.revision();
    }
    for (Slot& slot : slots_) {
      if (slot.entry == nullptr && log.revision() == revision_) {
        slot.entry = snapshot.Lookup(bindings_[slot.binding].name).get();
        slot.since = revision_;
      }
      if (slot.since <= log.revision()) entries[slot.binding] = slot.entry;
    }
    return entries;
  }

 private:
  const std::vector<Binding>& bindings_;
  mutable Mutex mutex_;
  mutable uint64_t revision_ ABSL_GUARDED_BY(mutex_) = 0;
  mutable std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
};

// Its address is the cache's key in Plan::memo.
constexpr char kEntryCacheOwner = 0;

}  // namespace

std::vector<std::shared_ptr<const ResidentTensor>> FindResidentBindings(const Plan& plan,
                                                                        const Snapshot& snapshot) {
  std::vector<std::shared_ptr<const ResidentTensor>> found(plan.bindings.size());
  if (std::ranges::none_of(plan.bindings, &Binding::resident)) return found;
  const Plan& base = plan.base != nullptr ? *plan.base : plan;
  const auto make = [&] { return std::make_shared<const EntryCache>(base.bindings); };
  const std::vector<const ResidentTensor*> entries =
      base.memo.GetOrMake<EntryCache>(&kEntryCacheOwner, make)->EntriesIn(snapshot);
  // The entries are seldom in the CPU's caches, and the atomic increments below would otherwise
  // wait for them one at a time.
  for (const ResidentTensor* entry : entries) __builtin_prefetch(entry);
  for (size_t index = 0; index < found.size(); ++index) {
    const Binding& binding = plan.bindings[index];
    if (entries[index] != nullptr) {
      HP_DCHECK(entries[index] == snapshot.Lookup(binding.name).get());
      found[index] = entries[index]->shared_from_this();
    } else if (binding.resident) {
      found[index] = snapshot.Lookup(binding.name);
    }
  }
  return found;
}

int64_t ResidentBindingsBytes(const Plan& plan) {
  if (plan.base != nullptr) return 0;
  const int64_t residents = std::ranges::count_if(plan.bindings, &Binding::resident);
  if (residents == 0) return 0;
  return kBytes<EntryCache> + residents * kBytes<EntryCache::Slot> + 6 * kAllocationOverhead;
}

}  // namespace halfpipe
