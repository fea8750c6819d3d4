// The memory behind tensors: how much there is, how it is laid out, and which devices have a copy.
// It knows no shape. A TensorHandle gives it one.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

class Device;

// The leading bytes of a Storage, in some device's memory.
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

// A byte never changes while a job can read it, but the storage may grow and shrink at its end. It
// does so on the host, and a device's copy catches up when a job needs the new bytes. At least one
// place, the host or a device, always holds all of them. Thread-safe.
class Storage {
 public:
  struct Replica {
    std::shared_ptr<DeviceCopy> copy;  // null if there is none
    int64_t current_bytes = 0;         // how many of its leading bytes equal the storage's
  };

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

  // The next three are for the storage's one owner, which calls them one at a time, once the bytes
  // are on the host. Readers go on meanwhile.
  //
  // Adds uninitialized bytes at the end, for the owner to fill. False if there is no room.
  bool Grow(int64_t capacity_bytes);
  // Grows by changing to other memory, which starts with the same bytes. Returns the old memory,
  // which readers may still hold, in a form that AttachTo() takes.
  std::shared_ptr<std::byte> MoveTo(std::shared_ptr<std::byte> host, int64_t capacity_bytes);
  // Drops bytes that nobody reads any more. Returns whether their memory was freed.
  bool Truncate(int64_t capacity_bytes);

  Replica ReplicaOn(const Device* device) const;
  // Null if `device` holds no copy.
  std::shared_ptr<DeviceCopy> CopyOn(const Device* device) const { return ReplicaOn(device).copy; }
  void SetReplica(const Device* device, Replica replica);
  // Forgets the copy on `device` unless it is the only one. Returns whether it is gone.
  bool DropCopy(const Device* device);

 private:
  std::atomic<int64_t> capacity_bytes_;
  const StorageLayout layout_ = StorageLayout::kRowMajor;
  mutable Mutex mutex_;
  // An empty tensor may be on the host and yet have no memory.
  bool on_host_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<std::byte> host_ ABSL_GUARDED_BY(mutex_);
  std::map<const Device*, Replica> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
