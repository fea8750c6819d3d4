#include "server/store/locks/storage_locks.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

bool IsEverything(const StorageLocks::Storages& storages) {
  return !storages.empty() && storages.front() == nullptr;
}

bool HasStorage(const StorageLocks::Storages& storages, const Storage* storage) {
  return std::ranges::find(storages, storage) != storages.end();
}

// It is quick for a call that reads the same weights as before, in the same order.
bool HasAllStorages(const StorageLocks::Storages& had, const StorageLocks::Storages& wanted) {
  if (IsEverything(had)) return true;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if ((i >= had.size() || had[i] != wanted[i]) && !HasStorage(had, wanted[i])) return false;
  }
  return true;
}

}  // namespace

StorageLocks::Lock::Line& StorageLocks::Lock::own_line() const {
  return mode_ == Mode::kRead ? locks_.readers_ : locks_.writers_;
}

StorageLocks::Lock::Line& StorageLocks::Lock::other_line() const {
  return mode_ == Mode::kRead ? locks_.writers_ : locks_.readers_;
}

bool StorageLocks::Lock::WaitsFor(const Lock& other) const {
  return other.ticket_ < ticket_ && other.owner_ != owner_ &&
         (IsEverything(storages_) || IsEverything(other.storages_) ||
          std::ranges::find_first_of(storages_, other.storages_) != storages_.end());
}

bool StorageLocks::Lock::IsGranted() const {
  for (const Lock* other : other_line()) {  // NOLINT(readability-use-anyofallof): for the mutex
    if (WaitsFor(*other)) return false;
  }
  return true;
}

void StorageLocks::Lock::Change(Storages storages, std::optional<uint64_t> ticket) {
  if (storages.empty() && storages_.empty()) return;
  std::vector<std::function<void()>> due;
  MutexLock lock(locks_.mutex_);
  if (storages_.empty()) position_ = own_line().insert(own_line().end(), this);
  if (storages.empty()) own_line().erase(position_);
  if (mode_ == Mode::kWrite && !storages_.empty()) ++locks_.writes_;
  storages_.swap(storages);
  ticket_ = ticket ? *ticket : ++locks_.last_ticket_;
  notify_ = nullptr;
  for (Lock* other : other_line()) {
    other->locks_.mutex_.AssumeHeld();  // it is the same mutex
    if (other->notify_ && other->IsGranted()) due.push_back(std::exchange(other->notify_, nullptr));
  }
  lock.Unlock();
  for (const std::function<void()>& notify : due) notify();
}

bool StorageLocks::Lock::Request(Storages storages) {
  const bool keeps_place =
      storages.empty() || (ticket_ != 0 && HasAllStorages(storages_, storages));
  Change(std::move(storages), keeps_place ? std::optional(ticket_) : std::nullopt);
  return keeps_place;
}

void StorageLocks::Lock::Retain(Storages storages) { Change(std::move(storages), 0); }

void StorageLocks::Lock::SetStallCheck(std::function<bool()> stalls) {
  const MutexLock lock(locks_.mutex_);
  stalls_.swap(stalls);
}

bool StorageLocks::Lock::is_granted() const {
  if (storages_.empty()) return true;
  const MutexLock lock(locks_.mutex_);
  return IsGranted();
}

void StorageLocks::Lock::OnGranted(std::function<void()> notify) {
  MutexLock lock(locks_.mutex_);
  if (!IsGranted()) {
    notify_ = std::move(notify);
    return;
  }
  lock.Unlock();
  notify();
}

bool StorageLocks::Lock::WaitsForStalledReader(const Storage* storage) const {
  std::vector<std::function<bool()>> checks;
  MutexLock lock(locks_.mutex_);
  for (const Lock* reader : other_line()) {
    if (!WaitsFor(*reader) || !HasStorage(reader->storages_, storage)) continue;
    if (reader->ticket_ == 0) return true;
    if (reader->stalls_) checks.push_back(reader->stalls_);
  }
  lock.Unlock();
  return std::ranges::any_of(checks, [](const std::function<bool()>& stalls) { return stalls(); });
}

}  // namespace halfpipe
