#include "server/store/tensor_store.h"

#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

bool IsAtOrUnder(absl::string_view name, absl::string_view prefix) {
  return absl::ConsumePrefix(&name, prefix) && (name.empty() || name.front() == '.');
}

}  // namespace

// Holds the lock on a store from which all that has expired is gone.
class TensorStore::Transaction {
 public:
  explicit Transaction(TensorStore& store) : store_(store), lock_(store.mutex_) {
    auto& expiries = store_.expiries_;
    if (expiries.empty()) return;
    const absl::Duration now = store_.clock_();
    while (!expiries.empty() && expiries.begin()->first <= now) {
      Remove(expiries.begin()->second->name());
    }
  }

  ~Transaction() { store_.index_holes_.Update(store_.size_ + std::ssize(store_.expiries_)); }

  // Changes no name yet, so that a failure loses nothing.
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> MakeEntry(Write& write,
                                                                  absl::Duration expiry) {
    return ResidentTensor::Make(store_.heap_, {write.name, ++store_.last_version_, expiry},
                                write.tensor, std::move(write.overhead));
  }

  void Put(const std::shared_ptr<const ResidentTensor>& resident) {
    Unlist(resident->name());
    store_.tree_.Insert(resident);
    ++store_.size_;
    if (resident->expiry() != absl::InfiniteDuration()) {
      store_.expiries_.emplace(resident->expiry(), resident.get());
    }
    if (resident->is_evictable()) store_.evictable_.Add(*resident);
  }

  bool Remove(absl::string_view name) {
    if (!Unlist(name)) return false;
    store_.tree_.Erase(name);
    return true;
  }

 private:
  // Takes the name's entry out of all but the tree.
  bool Unlist(absl::string_view name) {
    std::shared_ptr<const ResidentTensor> resident = store_.tree_.Find(name);
    if (resident == nullptr) return false;
    --store_.size_;
    store_.expiries_.erase({resident->expiry(), resident.get()});
    if (resident->is_evictable()) store_.evictable_.Remove(*resident);
    removed_.push_back(std::move(resident));
    return true;
  }

  TensorStore& store_;
  // Before the lock, so that unmapping a large tensor holds up nobody.
  std::vector<std::shared_ptr<const ResidentTensor>> removed_;
  const std::lock_guard<std::mutex> lock_;
};

TensorStore::TensorStore(MemoryBudget& budget, std::vector<std::string> read_only_prefixes,
                         Clock clock)
    : budget_(budget),
      read_only_prefixes_(std::move(read_only_prefixes)),
      clock_(std::move(clock)),
      heap_(budget) {
  budget_.SetReclaimer([this](int64_t shortfall) { return Reclaim(shortfall); });
}

TensorStore::~TensorStore() { budget_.SetReclaimer(nullptr); }

absl::Duration TensorStore::SteadyTime() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

Snapshot TensorStore::snapshot() {
  const Transaction transaction(*this);
  return Snapshot(tree_);
}

int64_t TensorStore::size() const {
  const std::lock_guard lock(mutex_);
  return size_;
}

absl::Status TensorStore::CheckNotReadOnly(absl::string_view name) const {
  for (const std::string& prefix : read_only_prefixes_) {
    // A tensor named `layers` would turn a program's `layers[0]` from a name into its first row.
    if (IsAtOrUnder(name, prefix) || IsAtOrUnder(prefix, name)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the tensor ", Quoted(name), " is read-only: --load has the prefix ", Quoted(prefix)));
    }
  }
  return absl::OkStatus();
}

absl::Status TensorStore::CheckWritable(absl::string_view name) const {
  HP_RETURN_IF_ERROR(CheckResidentName(name));
  return CheckNotReadOnly(name);
}

absl::Status TensorStore::Commit(std::vector<Write> writes, absl::Duration ttl) {
  Transaction transaction(*this);
  for (const Write& write : writes) {
    if (!write.expected_version) continue;
    const std::shared_ptr<const ResidentTensor> current = tree_.Find(write.name);
    if (current == nullptr || current->version() != write.expected_version) {
      return absl::AbortedError(absl::StrCat(
          "the tensor ", Quoted(write.name),
          " was replaced or deleted after this call read it; nothing was stored, so run it again"));
    }
  }
  const absl::Duration expiry = clock_() + ttl;
  std::vector<std::shared_ptr<const ResidentTensor>> entries;
  for (Write& write : writes) {
    HP_ASSIGN_OR_RETURN(entries.emplace_back(), transaction.MakeEntry(write, expiry));
  }
  for (const auto& entry : entries) transaction.Put(entry);
  return absl::OkStatus();
}

absl::Status TensorStore::Preload(Write write) {
  HP_RETURN_IF_ERROR(CheckResidentName(write.name));
  if (absl::StartsWith(write.name, kContentNamePrefix)) {
    return absl::InvalidArgumentError("names under `sha256.` cannot be loaded from files");
  }
  Transaction transaction(*this);
  if (tree_.Find(write.name) != nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor ", Quoted(write.name), " is loaded twice"));
  }
  HP_ASSIGN_OR_RETURN(const auto entry, transaction.MakeEntry(write, absl::InfiniteDuration()));
  transaction.Put(entry);
  return absl::OkStatus();
}

absl::StatusOr<int> TensorStore::Erase(const std::vector<absl::string_view>& names) {
  // The names that are passed over, however many, cost no time under the lock.
  const Snapshot before = snapshot();
  std::set<absl::string_view> present;
  for (const absl::string_view name : names) {
    if (before.Lookup(name) == nullptr) continue;
    HP_RETURN_IF_ERROR(CheckNotReadOnly(name));
    present.insert(name);
  }
  Transaction transaction(*this);
  int count = 0;
  for (const absl::string_view name : present) count += transaction.Remove(name) ? 1 : 0;
  return count;
}

void TensorStore::Expire() { const Transaction transaction(*this); }

bool TensorStore::Compact() {
  // While a snapshot pins the old entries, their copies only add to the memory in use.
  const bool is_overdrawn = budget_.used_bytes() > budget_.limit_bytes() + 2 * Slab::kBytes;
  if (heap_.stranded_bytes() == 0 || is_overdrawn) return false;
  std::shared_ptr<Slab> slab;  // freed outside the lock
  Transaction transaction(*this);
  slab = heap_.TakeSparsest();
  if (slab == nullptr) return false;
  for (const absl::string_view name : slab->names()) {
    const std::shared_ptr<const ResidentTensor> resident = tree_.Find(name);
    if (resident == nullptr || &resident->slab() != slab.get()) continue;
    const auto copy = resident->Relocated(heap_, budget_);
    if (!copy.ok()) {
      heap_.Retire(slab);
      return false;
    }
    transaction.Put(*copy);
  }
  return true;
}

bool TensorStore::Reclaim(int64_t shortfall) {
  std::unique_lock lock(mutex_);
  const int64_t evictable_bytes = evictable_.bytes();
  lock.unlock();
  // A call that is refused anyway costs nobody their tensors.
  if (shortfall > heap_.stranded_bytes() + evictable_bytes) return false;
  return Compact() || Evict(shortfall);
}

bool TensorStore::Evict(int64_t shortfall) {
  std::vector<ChargedTensor> evicted;  // freed outside the lock
  Transaction transaction(*this);
  for (const ResidentTensor* victim : evictable_.ChooseVictims(shortfall)) {
    ChargedTensor tensor = victim->Evict();
    if (!tensor.handle) continue;
    evicted.push_back(std::move(tensor));
    transaction.Remove(victim->name());
    ++evictions_;
  }
  return !evicted.empty();
}

}  // namespace halfpipe
