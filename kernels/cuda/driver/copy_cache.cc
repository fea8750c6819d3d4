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
  const std::lock_guard lock(mutex_);
  UseOf(storage) = {.device = device, .time = ++clock_};
}

int64_t CopyCache::CountMiss(const std::shared_ptr<Storage>& storage) {
  const std::lock_guard lock(mutex_);
  return ++UseOf(storage).misses;
}

bool CopyCache::BeginUpload(const Storage& storage, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  upload_ended_.wait_for(lock, patience, [&] { return !uploading_.contains(&storage); });
  return uploading_.insert(&storage).second;
}

void CopyCache::EndUpload(const Storage& storage) {
  const std::lock_guard lock(mutex_);
  uploading_.erase(&storage);
  upload_ended_.notify_all();
}

bool CopyCache::DropOldest() {
  std::unique_lock lock(mutex_);
  std::vector<std::pair<std::weak_ptr<Storage>, Use>> by_age(uses_.begin(), uses_.end());
  lock.unlock();
  std::ranges::sort(by_age, {}, [](const auto& entry) { return entry.second.time; });
  return std::ranges::any_of(by_age, [](const auto& entry) {
    const std::shared_ptr<Storage> storage = entry.first.lock();
    const Device* device = entry.second.device;
    // The two owners are the storage and this question.
    return storage != nullptr && storage->CopyOn(device).use_count() == 2 &&
           storage->DropCopy(device);
  });
}

}  // namespace halfpipe::cuda
