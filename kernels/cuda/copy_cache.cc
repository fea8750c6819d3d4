#include "kernels/cuda/copy_cache.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace halfpipe::cuda {

CopyCache::Use& CopyCache::UseOf(const std::shared_ptr<Value>& value) {
  if (uses_.size() >= next_sweep_) {
    std::erase_if(uses_, [](const auto& entry) { return entry.first.expired(); });
    next_sweep_ = 2 * uses_.size() + 1;
  }
  return uses_[value];
}

void CopyCache::Touch(const std::shared_ptr<Value>& value, const Device* device) {
  const std::lock_guard lock(mutex_);
  UseOf(value) = {.device = device, .time = ++clock_};
}

int64_t CopyCache::CountMiss(const std::shared_ptr<Value>& value) {
  const std::lock_guard lock(mutex_);
  return ++UseOf(value).misses;
}

bool CopyCache::BeginUpload(const Value& value, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  upload_ended_.wait_for(lock, patience, [&] { return !uploading_.contains(&value); });
  return uploading_.insert(&value).second;
}

void CopyCache::EndUpload(const Value& value) {
  const std::lock_guard lock(mutex_);
  uploading_.erase(&value);
  upload_ended_.notify_all();
}

bool CopyCache::DropOldest() {
  std::unique_lock lock(mutex_);
  std::vector<std::pair<std::weak_ptr<Value>, Use>> by_age(uses_.begin(), uses_.end());
  lock.unlock();
  std::ranges::sort(by_age, {}, [](const auto& entry) { return entry.second.time; });
  return std::ranges::any_of(by_age, [](const auto& entry) {
    const std::shared_ptr<Value> value = entry.first.lock();
    const Device* device = entry.second.device;
    // The two owners are the value and this question.
    return value != nullptr && value->CopyOn(device).use_count() == 2 && value->DropCopy(device);
  });
}

}  // namespace halfpipe::cuda
