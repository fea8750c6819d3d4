// A map that is bounded in bytes, and evicts the least recently used entries first.
#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>
#include <vector>

namespace halfpipe {

// Not thread-safe: its owner locks around it.
template <typename Key, typename T>
class LruCache {
 public:
  explicit LruCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Null if the key is absent. It counts as a use. The pointer is valid until the next Insert().
  const T* Find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    oldest_first_.splice(oldest_first_.end(), oldest_first_, found->second.age);
    return &found->second.value;
  }

  // It does not count as a use.
  bool Contains(const Key& key) const { return entries_.contains(key); }

  // Adds or replaces an entry, and evicts others until all fit. The new entry stays even if it is
  // too large by itself. Returns the values that left, so that the owner can destroy them after it
  // has released its lock.
  [[nodiscard]] std::vector<T> Insert(Key key, T value, int64_t bytes) {
    std::vector<T> removed;
    if (Contains(key)) removed.push_back(Remove(key));
    while (!entries_.empty() && bytes > capacity_bytes_ - bytes_) {
      removed.push_back(Remove(*oldest_first_.front()));
    }
    const auto added = entries_.emplace(std::move(key), Entry{std::move(value), bytes}).first;
    added->second.age = oldest_first_.insert(oldest_first_.end(), &added->first);
    bytes_ += bytes;
    return removed;
  }

  int64_t bytes() const { return bytes_; }

 private:
  // It points to the map's keys, which a rehash does not move.
  using AgeList = std::list<const Key*>;

  struct Entry {
    T value;
    int64_t bytes = 0;
    typename AgeList::iterator age;
  };

  T Remove(const Key& key) {
    auto node = entries_.extract(key);
    oldest_first_.erase(node.mapped().age);
    bytes_ -= node.mapped().bytes;
    return std::move(node.mapped().value);
  }

  const int64_t capacity_bytes_;
  int64_t bytes_ = 0;
  std::unordered_map<Key, Entry> entries_;
  AgeList oldest_first_;
};

}  // namespace halfpipe
