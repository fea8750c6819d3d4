// The memory behind tensors: how much there is, how it is laid out, and which devices have a copy.
// It knows no shape. A TensorHandle gives it one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

class Device;

// All the bytes of a Storage, in some device's memory.
class DeviceCopy {
 public:
  virtual ~DeviceCopy() = default;

  // Blocks while it copies the first `bytes` to the host. DATA_LOSS if the device is lost.
  virtual absl::Status Download(std::byte* to, int64_t bytes) const = 0;
};

// The order of the elements in memory. It is the same in every copy. Each reader switches on it
// without a default, so a new layout does not compile until all of them handle it.
enum class StorageLayout : uint8_t {
  kRowMajor,
};

// The bytes never change once a job can read them, so copies never go stale. At least one place,
// the host or a device, always holds them. Thread-safe.
class Storage {
 public:
  // Adopts host memory.
  Storage(std::shared_ptr<std::byte> host, int64_t capacity_bytes,
          StorageLayout layout = StorageLayout::kRowMajor);
  // For a result whose only copy is on `device`.
  Storage(const Device* device, std::shared_ptr<DeviceCopy> copy, int64_t capacity_bytes);

  int64_t capacity_bytes() const { return capacity_bytes_; }
  StorageLayout layout() const { return layout_; }

  // The bytes in host memory, in layout(). If only a device has them, the first call downloads
  // them, and they stay.
  absl::StatusOr<std::shared_ptr<std::byte>> HostBytes();
  bool on_host() const;

  // Null if `device` holds no copy.
  std::shared_ptr<DeviceCopy> CopyOn(const Device* device) const;
  void AddCopy(const Device* device, std::shared_ptr<DeviceCopy> copy);
  // Forgets the copy on `device` unless it is the only one. Returns whether it is gone.
  bool DropCopy(const Device* device);

 private:
  const int64_t capacity_bytes_;
  const StorageLayout layout_ = StorageLayout::kRowMajor;
  mutable Mutex mutex_;
  // An empty tensor may be on the host and yet have no memory.
  bool on_host_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<std::byte> host_ ABSL_GUARDED_BY(mutex_);
  std::map<const Device*, std::shared_ptr<DeviceCopy>> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
