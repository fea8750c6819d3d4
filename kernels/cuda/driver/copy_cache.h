// Remembers which tensors have a copy on one device, so that memory can be taken back.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "kernels/runtime/storage.h"

namespace halfpipe::cuda {

// The values own their copies. Thread-safe.
class CopyCache {
 public:
  // Notes that the copy of `storage` on `device` exists and has just been used.
  void Touch(const std::shared_ptr<Storage>& storage, const Device* device);
  // Drops the least recently used copy that no job reads and that is not its tensor's only one.
  // Returns false if there is none.
  bool DropOldest();

  // Notes that a call would have to upload `storage`. Returns how many have since its last Touch().
  int64_t CountMiss(const std::shared_ptr<Storage>& storage);

  // One job at a time uploads a storage. Returns false if another still does after `patience`.
  bool BeginUpload(const Storage& storage, std::chrono::milliseconds patience);
  void EndUpload(const Storage& storage);

 private:
  struct Use {
    const Device* device = nullptr;
    uint64_t time = 0;
    int64_t misses = 0;
  };

  // Needs the lock.
  Use& UseOf(const std::shared_ptr<Storage>& storage);

  std::mutex mutex_;
  std::map<std::weak_ptr<Storage>, Use, std::owner_less<>> uses_;
  uint64_t clock_ = 0;
  size_t next_sweep_ = 0;
  std::set<const Storage*> uploading_;
  std::condition_variable upload_ended_;
};

}  // namespace halfpipe::cuda
