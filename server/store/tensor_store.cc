#include "server/store/tensor_store.h"

#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

bool IsAtOrUnder(absl::string_view name, absl::string_view prefix) {
  return absl::ConsumePrefix(&name, prefix) && (name.empty() || name.front() == '.');
}

}  // namespace

// Holds the store's lock, and begins by removing the tensors that have expired.
class ABSL_SCOPED_LOCKABLE TensorStore::Transaction {
 public:
  explicit Transaction(TensorStore& store) ABSL_EXCLUSIVE_LOCK_FUNCTION(store.mutex_)
      : store_(store), lock_(store.mutex_) {
    store_.RemoveExpired(*this);
  }

  ~Transaction() ABSL_UNLOCK_FUNCTION() {
    store_.index_holes_.Update(store_.size_ + std::ssize(store_.expiries_));
  }

  void FreeAfterUnlocking(std::shared_ptr<const ResidentTensor> resident) {
    removed_.push_back(std::move(resident));
  }

 private:
  TensorStore& store_;
  // Declared before `lock_` and so destroyed after it: unmapping a large tensor is slow.
  std::vector<std::shared_ptr<const ResidentTensor>> removed_;
  const MutexLock lock_;
};

absl::StatusOr<std::shared_ptr<const ResidentTensor>> TensorStore::MakeEntry(
    Write& write, absl::Duration expiry) {
  return ResidentTensor::Make(heap_, {write.name, ++last_version_, expiry}, write.tensor,
                              std::move(write.overhead));
}

void TensorStore::Put(Transaction& transaction,
                      const std::shared_ptr<const ResidentTensor>& resident) {
  Unlist(transaction, resident->name());
  tree_.Insert(resident);
  log_.Add(resident->name());
  ++size_;
  if (const Storage* storage = resident->shareable_storage()) ++name_counts_[storage];
  if (resident->expiry() != absl::InfiniteDuration()) {
    expiries_.emplace(resident->expiry(), resident.get());
  }
  if (resident->is_evictable()) evictable_.Add(*resident);
}

bool TensorStore::Remove(Transaction& transaction, absl::string_view name) {
  if (!Unlist(transaction, name)) return false;
  tree_.Erase(name);
  log_.Add(name);
  return true;
}

void TensorStore::RemoveExpired(Transaction& transaction) {
  if (expiries_.empty()) return;
  const absl::Duration now = clock_();
  while (!expiries_.empty() && expiries_.begin()->first <= now) {
    Remove(transaction, expiries_.begin()->second->name());
  }
}

bool TensorStore::Unlist(Transaction& transaction, absl::string_view name) {
  std::shared_ptr<const ResidentTensor> resident = tree_.Find(name);
  if (resident == nullptr) return false;
  --size_;
  const Storage* const storage = resident->shareable_storage();
  if (storage != nullptr && --name_counts_[storage] == 0) name_counts_.erase(storage);
  expiries_.erase({resident->expiry(), resident.get()});
  HP_DCHECK(std::ssize(expiries_) <= size_);
  if (resident->is_evictable()) evictable_.Remove(*resident);
  transaction.FreeAfterUnlocking(std::move(resident));
  return true;
}

TensorStore::TensorStore(MemoryBudget& budget, std::vector<std::string> read_only_prefixes,
                         Clock clock)
    : budget_(budget),
      read_only_prefixes_(std::move(read_only_prefixes)),
      clock_(std::move(clock)) {
  budget_.SetReclaimer([this](int64_t shortfall) { return Reclaim(shortfall); });
}

TensorStore::~TensorStore() { budget_.SetReclaimer(nullptr); }

absl::Duration TensorStore::SteadyTime() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

Snapshot TensorStore::snapshot() {
  const Transaction transaction(*this);
  return {tree_, log_};
}

int64_t TensorStore::size() const {
  const MutexLock lock(mutex_);
  return size_;
}

bool TensorStore::IsShared(const Storage* storage) const {
  const MutexLock lock(mutex_);
  const auto found = name_counts_.find(storage);
  return found != name_counts_.end() && found->second > 1;
}

absl::Status TensorStore::CheckNotReadOnly(absl::string_view name) const {
  for (const std::string& prefix : read_only_prefixes_) {
    // Ancestors are refused too: a tensor named `layers` would change a program's `layers[0]` from
    // the name `layers.0` into the first row of that tensor.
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

absl::Status TensorStore::CheckVersionLocked(absl::string_view name, uint64_t version) const {
  const std::shared_ptr<const ResidentTensor> current = tree_.Find(name);
  if (current != nullptr && current->version() == version) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(
      "the tensor ", Quoted(name),
      " was replaced or deleted after this call read it; nothing was stored, so run it again"));
}

absl::Status TensorStore::CheckVersion(absl::string_view name, uint64_t version) {
  const Transaction transaction(*this);
  return CheckVersionLocked(name, version);
}

absl::Status TensorStore::Commit(std::vector<Write> writes, absl::Duration ttl) {
  Transaction transaction(*this);
  for (const Write& write : writes) {
    if (!write.expected_version) continue;
    HP_RETURN_IF_ERROR(CheckVersionLocked(write.name, *write.expected_version));
  }
  const absl::Duration expiry = clock_() + ttl;
  std::vector<std::shared_ptr<const ResidentTensor>> entries;
  for (Write& write : writes) {
    HP_ASSIGN_OR_RETURN(entries.emplace_back(), MakeEntry(write, expiry));
  }
  for (const auto& entry : entries) Put(transaction, entry);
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
  HP_ASSIGN_OR_RETURN(const auto entry, MakeEntry(write, absl::InfiniteDuration()));
  Put(transaction, entry);
  return absl::OkStatus();
}

absl::StatusOr<int> TensorStore::Erase(const std::vector<absl::string_view>& names,
                                       absl::string_view prefix) {
  // Filter on a snapshot first, so that any number of unknown names costs no time under the lock.
  const Snapshot before = snapshot();
  std::set<absl::string_view> present;
  for (const absl::string_view name : names) {
    if (before.Lookup(name) == nullptr) continue;
    HP_RETURN_IF_ERROR(CheckNotReadOnly(name));
    present.insert(name);
  }
  Transaction transaction(*this);
  // Listed under the lock, or a call that stored several names meanwhile could lose only some.
  for (const absl::string_view name : Snapshot(tree_, log_).NamesAtOrUnder(prefix)) {
    HP_RETURN_IF_ERROR(CheckNotReadOnly(name));
    present.insert(name);
  }
  int count = 0;
  for (const absl::string_view name : present) count += Remove(transaction, name) ? 1 : 0;
  return count;
}

void TensorStore::Expire() { const Transaction transaction(*this); }

bool TensorStore::Compact() {
  // While a snapshot pins the old entries, copying them only adds to the memory in use. So stop
  // once the budget is well overdrawn.
  const bool is_overdrawn = budget_.used_bytes() > budget_.limit_bytes() + 2 * Slab::kBytes;
  if (ledger_->stranded_bytes() == 0 || is_overdrawn) return false;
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
    Put(transaction, *copy);
  }
  return true;
}

bool TensorStore::Reclaim(int64_t shortfall) {
  MutexLock lock(mutex_);
  const int64_t evictable_bytes = evictable_.bytes();
  lock.Unlock();
  // Evict nothing for a reservation that would be refused anyway.
  if (shortfall > ledger_->stranded_bytes() + evictable_bytes) return false;
  return Compact() || Evict(shortfall);
}

bool TensorStore::Evict(int64_t shortfall) {
  std::vector<ChargedTensor> evicted;  // freed outside the lock
  Transaction transaction(*this);
  for (const ResidentTensor* victim : evictable_.ChooseVictims(shortfall)) {
    ChargedTensor tensor = victim->Evict();
    if (!tensor.handle) continue;
    evicted.push_back(std::move(tensor));
    Remove(transaction, victim->name());
    ++evictions_;
  }
  return !evicted.empty();
}

}  // namespace halfpipe
