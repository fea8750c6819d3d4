#include "kernels/cuda/driver/copy_cache.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace halfpipe::cuda {

CopyCache::Use& CopyCache::UseOf(const std::shared_ptr<Storage>& storage) {
  if (uses_.size() >= next_sweep_) {
    std::erase_if(uses_, [](const auto& entry) { return entry.first.expired(); });
    next_sweep_ = 2 * uses_.size() + 1;
  }
  return uses_[storage];
}

void CopyCache::Add(const std::shared_ptr<Storage>& storage, const Device* device,
                    CachedCopy& copy) {
  Touch(copy);
  const MutexLock lock(mutex_);
  UseOf(storage) = {.device = device};
}

void CopyCache::CountMiss(const std::shared_ptr<Storage>& storage) {
  const MutexLock lock(mutex_);
  ++UseOf(storage).misses;
}

int64_t CopyCache::Misses(const std::shared_ptr<Storage>& storage) const {
  const MutexLock lock(mutex_);
  const auto found = uses_.find(storage);
  return found == uses_.end() ? 0 : found->second.misses;
}

bool CopyCache::BeginUpload(const Storage& storage, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const MutexLock lock(mutex_);
  while (uploading_.contains(&storage) && upload_ended_.WaitUntil(mutex_, deadline)) continue;
  return uploading_.insert(&storage).second;
}

void CopyCache::EndUpload(const Storage& storage) {
  const MutexLock lock(mutex_);
  uploading_.erase(&storage);
  upload_ended_.NotifyAll();
}

bool CopyCache::DropOldest() {
  struct Candidate {
    uint64_t last_use;
    std::shared_ptr<Storage> storage;
    const Device* device;
  };
  MutexLock lock(mutex_);
  const std::vector<std::pair<std::weak_ptr<Storage>, Use>> uses(uses_.begin(), uses_.end());
  lock.Unlock();
  std::vector<Candidate> by_age;
  for (const auto& [weak, use] : uses) {
    std::shared_ptr<Storage> storage = weak.lock();
    const auto copy = storage == nullptr ? nullptr : storage->CopyOn(use.device);
    if (copy == nullptr) continue;
    by_age.push_back({static_cast<CachedCopy&>(*copy).last_use_, std::move(storage), use.device});
  }
  std::ranges::sort(by_age, {}, &Candidate::last_use);
  return std::ranges::any_of(by_age, [](const Candidate& one) {
    // Two references, the storage's and ours, mean that no running job reads this copy.
    return one.storage->CopyOn(one.device).use_count() == 2 && one.storage->DropCopy(one.device);
  });
}

}  // namespace halfpipe::cuda
