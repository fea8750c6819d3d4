// A bounded cache of things that are slow to make.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/base/lru_cache.h"
#include "kernels/base/mutex.h"

namespace halfpipe::cuda {

// Callers who want the same key at the same time wait for one call of `make`, and those who want
// other keys do not. Failures are not kept. `T` has a member bytes(). Thread-safe.
template <typename T>
class OnceCache {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const T>>;

  explicit OnceCache(int64_t limit_bytes) : made_(limit_bytes) {}

  Result GetOrMake(const std::string& key, absl::FunctionRef<Result()> make) {
    std::vector<std::shared_ptr<const T>> evicted;  // destroyed once the lock is released
    MutexLock lock(mutex_);
    if (const std::shared_ptr<const T>* found = made_.Find(key)) return *found;
    if (const auto found = being_made_.find(key); found != being_made_.end()) {
      const std::shared_future<Result> result = found->second;
      lock.Unlock();
      return result.get();
    }
    std::promise<Result> promise;
    being_made_.emplace(key, promise.get_future().share());
    lock.Unlock();

    Result result = make();
    promise.set_value(result);

    lock.Lock();
    being_made_.erase(key);
    if (result.ok()) evicted = made_.Insert(key, *result, std::ssize(key) + (*result)->bytes());
    return result;
  }

  // Whether the value is ready, which also marks it as recently used. Never waits for `make`.
  bool TouchIfMade(const std::string& key) {
    const MutexLock lock(mutex_);
    return made_.Find(key) != nullptr;
  }

  // Also true while the value is being made.
  bool Contains(const std::string& key) const {
    const MutexLock lock(mutex_);
    return made_.Contains(key) || being_made_.contains(key);
  }

 private:
  mutable Mutex mutex_;
  LruCache<std::string, std::shared_ptr<const T>> made_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<std::string, std::shared_future<Result>> being_made_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe::cuda
