#include "kernels/cuda/copy_cache.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace halfpipe::cuda {

void CopyCache::Touch(const std::shared_ptr<Value>& value, const Device* device) {
  const std::lock_guard lock(mutex_);
  uses_[value] = {device, ++clock_};
  if (uses_.size() < next_sweep_) return;
  std::erase_if(uses_, [](const auto& entry) { return entry.first.expired(); });
  next_sweep_ = 2 * uses_.size() + 1;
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
