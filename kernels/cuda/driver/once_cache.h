// A bounded cache of things that are slow to make.
#pragma once

#include <cstdint>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace halfpipe::cuda {

// Callers who want the same key share one making, and hold up nobody else. Failures are not kept.
// `T` has a member bytes(). Thread-safe.
template <typename T>
class OnceCache {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const T>>;

  explicit OnceCache(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  Result GetOrMake(const std::string& key, absl::FunctionRef<Result()> make) {
    std::unique_lock lock(mutex_);
    const auto [found, is_new] = entries_.try_emplace(key);
    Entry& entry = found->second;
    if (!is_new) {
      if (entry.bytes > 0) by_age_.splice(by_age_.end(), by_age_, entry.age);
      const std::shared_future<Result> result = entry.result;
      lock.unlock();
      return result.get();
    }
    const std::string* stored_key = &found->first;
    std::promise<Result> promise;
    entry.result = promise.get_future().share();
    lock.unlock();

    Result result = make();
    promise.set_value(result);

    std::list<Entry> evicted;  // dies after the lock
    const std::lock_guard relock(mutex_);
    if (!result.ok()) {
      entries_.erase(key);
      return result;
    }
    entry.bytes = static_cast<int64_t>(key.size()) + (*result)->bytes();
    entry.age = by_age_.insert(by_age_.end(), stored_key);
    bytes_ += entry.bytes;
    while (bytes_ > limit_bytes_ && by_age_.size() > 1) {
      evicted.push_back(std::move(entries_.extract(*by_age_.front()).mapped()));
      by_age_.pop_front();
      bytes_ -= evicted.back().bytes;
    }
    return result;
  }

  // Never waits. Counts as a use.
  bool TouchIfMade(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end() || found->second.bytes == 0) return false;
    by_age_.splice(by_age_.end(), by_age_, found->second.age);
    return true;
  }

  // Also true while it is being made.
  bool Contains(const std::string& key) const {
    const std::lock_guard lock(mutex_);
    return entries_.contains(key);
  }

 private:
  struct Entry {
    std::shared_future<Result> result;
    // Both are set once the value is made. Until then it cannot be evicted.
    int64_t bytes = 0;
    std::list<const std::string*>::iterator age;
  };

  const int64_t limit_bytes_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
  std::list<const std::string*> by_age_;
  int64_t bytes_ = 0;
};

}  // namespace halfpipe::cuda
