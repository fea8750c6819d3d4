// Tracks the storages that have a copy on one device, so that copies can be evicted when memory
// runs out.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <set>

#include "kernels/base/mutex.h"
#include "kernels/runtime/storage.h"

namespace halfpipe::cuda {

class CachedCopy : public DeviceCopy {
 private:
  friend class CopyCache;
  std::atomic<uint64_t> last_use_ = 0;
};

// The storages own their copies. Thread-safe.
class CopyCache {
 public:
  // Notes that `storage` has a new or longer `copy` on `device`.
  void Add(const std::shared_ptr<Storage>& storage, const Device* device, CachedCopy& copy);
  // Notes a use. It takes no lock, as each job touches all of a model's weights.
  void Touch(CachedCopy& copy) { copy.last_use_.store(++clock_, std::memory_order_relaxed); }
  // Drops the least recently used copy that no job reads and that is not its tensor's only one.
  // Returns false if there is none.
  bool DropOldest();

  // Notes that a job went elsewhere, and would have had to upload `storage` to run here.
  void CountMiss(const std::shared_ptr<Storage>& storage);
  // The misses of `storage` since its last Add().
  int64_t Misses(const std::shared_ptr<Storage>& storage) const;

  // Claims the right to upload a storage, which one job holds at a time. Returns false if another
  // job still holds it after `patience`.
  bool BeginUpload(const Storage& storage, std::chrono::milliseconds patience);
  void EndUpload(const Storage& storage);

 private:
  struct Use {
    const Device* device = nullptr;
    int64_t misses = 0;
  };

  Use& UseOf(const std::shared_ptr<Storage>& storage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<uint64_t> clock_ = 0;
  mutable Mutex mutex_;
  std::map<std::weak_ptr<Storage>, Use, std::owner_less<>> uses_ ABSL_GUARDED_BY(mutex_);
  size_t next_sweep_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<const Storage*> uploading_ ABSL_GUARDED_BY(mutex_);
  CondVar upload_ended_;
};

}  // namespace halfpipe::cuda
