// Remembers which tensors have a copy on one device, so that memory can be taken back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "kernels/device/value.h"

namespace halfpipe::cuda {

// The values own their copies. Thread-safe.
class CopyCache {
 public:
  // Notes that the copy of `value` on `device` exists and has just been used.
  void Touch(const std::shared_ptr<Value>& value, const Device* device);
  // Drops the least recently used copy that no job reads and that is not its tensor's only one.
  // Returns false if there is none.
  bool DropOldest();

 private:
  struct Use {
    const Device* device = nullptr;
    uint64_t time = 0;
  };

  std::mutex mutex_;
  std::map<std::weak_ptr<Value>, Use, std::owner_less<>> uses_;
  uint64_t clock_ = 0;
  size_t next_sweep_ = 0;
};

}  // namespace halfpipe::cuda
