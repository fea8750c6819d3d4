#include "server/store/tensor_store.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/program/diagnostics.h"
#include "kernels/tensor/content_name.h"
#include "kernels/tensor/status_macros.h"
#include "server/store/names.h"

namespace halfpipe {

int64_t Resident::OverheadBytes(absl::string_view name) {
  constexpr int64_t kBookkeepingBytes = 1024;
  return kBookkeepingBytes + std::ssize(name);
}

absl::StatusOr<std::shared_ptr<const Resident>> Snapshot::Require(absl::string_view name) const {
  if (std::shared_ptr<const Resident> resident = Lookup(name)) return resident;
  language::NearestName nearest;
  // One digest is never a misspelling of another.
  if (!absl::StartsWith(name, kContentNamePrefix)) {
    ForEachName("", [&](absl::string_view other) { return nearest.Consider(name, other); });
  }
  std::string message = absl::StrCat("no resident tensor is named ", Quoted(name));
  if (!nearest.best().empty())
    absl::StrAppend(&message, "; the nearest is ", Quoted(nearest.best()));
  return absl::NotFoundError(message);
}

void Snapshot::List(absl::string_view prefix, absl::string_view after,
                    const std::function<bool(const Resident&)>& visit) const {
  tree_.VisitFrom(std::max(prefix, after), [&](const Resident& resident) {
    return resident.name == after || (absl::StartsWith(resident.name, prefix) && visit(resident));
  });
}

std::optional<TensorType> Snapshot::Find(absl::string_view name) const {
  const std::shared_ptr<const Resident> resident = Lookup(name);
  if (resident == nullptr) return std::nullopt;
  return resident->tensor.value->type();
}

bool Snapshot::HasPrefix(absl::string_view prefix) const {
  bool found = false;
  List(prefix, "", [&](const Resident&) { return !(found = true); });
  return found;
}

void Snapshot::ForEachName(absl::string_view prefix,
                           const std::function<bool(absl::string_view)>& visit) const {
  List(prefix, "", [&](const Resident& resident) { return visit(resident.name); });
}

// Holds the lock on a store from which all that has expired is gone.
class TensorStore::Transaction {
 public:
  explicit Transaction(TensorStore& store) : store_(store), lock_(store.mutex_) {
    auto& expiries = store_.expiries_;
    if (expiries.empty()) return;
    const absl::Duration now = store_.clock_();
    while (!expiries.empty() && expiries.begin()->first <= now) {
      Remove(expiries.begin()->second->name);
    }
  }

  void Put(Write& write, absl::Duration expiry) {
    Remove(write.name);
    const auto resident = std::make_shared<const Resident>(Resident{
        std::move(write.name), std::move(write.tensor), std::move(write.overhead), expiry});
    store_.tree_.Insert(resident);
    ++store_.size_;
    if (expiry != absl::InfiniteDuration()) store_.expiries_.emplace(expiry, resident.get());
  }

  bool Remove(absl::string_view name) {
    std::shared_ptr<const Resident> resident = store_.tree_.Find(name);
    if (resident == nullptr) return false;
    store_.tree_.Erase(name);
    --store_.size_;
    store_.expiries_.erase({resident->expiry, resident.get()});
    removed_.push_back(std::move(resident));
    return true;
  }

 private:
  TensorStore& store_;
  // Before the lock, so that unmapping a large tensor holds up nobody.
  std::vector<std::shared_ptr<const Resident>> removed_;
  const std::lock_guard<std::mutex> lock_;
};

TensorStore::TensorStore(std::vector<std::string> read_only_prefixes, Clock clock)
    : read_only_prefixes_(std::move(read_only_prefixes)), clock_(std::move(clock)) {}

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
    absl::string_view rest = name;
    if (absl::ConsumePrefix(&rest, prefix) && (rest.empty() || rest.front() == '.')) {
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
    if (write.expected != nullptr && tree_.Find(write.name) != write.expected) {
      return absl::AbortedError(absl::StrCat(
          "the tensor ", Quoted(write.name),
          " was replaced or deleted after this call read it; nothing was stored, so run it again"));
    }
  }
  const absl::Duration expiry = clock_() + ttl;
  for (Write& write : writes) transaction.Put(write, expiry);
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
  transaction.Put(write, absl::InfiniteDuration());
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

}  // namespace halfpipe
