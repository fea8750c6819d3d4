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

void CopyCache::Touch(const std::shared_ptr<Storage>& storage, const Device* device) {
  const MutexLock lock(mutex_);
  UseOf(storage) = {.device = device, .time = ++clock_};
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
  MutexLock lock(mutex_);
  std::vector<std::pair<std::weak_ptr<Storage>, Use>> by_age(uses_.begin(), uses_.end());
  lock.Unlock();
  std::ranges::sort(by_age, {}, [](const auto& entry) { return entry.second.time; });
  return std::ranges::any_of(by_age, [](const auto& entry) {
    const std::shared_ptr<Storage> storage = entry.first.lock();
    const Device* device = entry.second.device;
    // Two references, the storage's and ours, mean that no running job reads this copy.
    return storage != nullptr && storage->CopyOn(device).use_count() == 2 &&
           storage->DropCopy(device);
  });
}

}  // namespace halfpipe::cuda
