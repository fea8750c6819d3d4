// The memory behind tensors: how much there is, how it is laid out, and which devices have a copy.
// It knows no shape. A TensorHandle gives it one.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "kernels/tensor/interleaving.h"

namespace halfpipe {

class Device;

// The leading bytes of a Storage, in some device's memory.
class DeviceCopy {
 public:
  virtual ~DeviceCopy() = default;

  // Blocks while it copies the first `bytes` to the host. DATA_LOSS if the device is lost.
  virtual absl::Status Download(std::byte* to, int64_t bytes) const = 0;
};

// A storage's bytes on the host. Their layout does not change while this, or any copy of `data`,
// exists. Offsets and sizes count bytes in row-major order, and are whole elements.
struct HostBytes {
  std::shared_ptr<std::byte> data;
  Interleaving interleaving;

  bool is_row_major() const { return interleaving.groups == 0; }
  void Read(int64_t offset, int64_t bytes, std::byte* to) const;
  void Write(int64_t offset, int64_t bytes, const std::byte* from) const;
};

// The layout that a job would read a storage fastest in.
struct LayoutWish {
  int64_t element_bytes = 0;
  int64_t row_length = 0;  // of interleaved rows, or 0 for row-major
  // The time that the other layout would cost the job, where 1 is what a product with all of the
  // storage gains from interleaving.
  float strength = 1;
};

// An element never changes while a job can read it, but it may between jobs, and the storage may
// grow and shrink at its end. All of that happens on the host, and a device's copy, which is always
// row-major, catches up when a job needs it. At least one place, the host or a device, always holds
// all the bytes. Thread-safe.
class Storage {
 public:
  struct ByteRange {
    int64_t offset = 0;
    int64_t bytes = 0;
  };
  struct Replica {
    std::shared_ptr<DeviceCopy> copy;  // null if there is none
    // This many of its leading bytes equal the storage's, except for those that are `stale`.
    int64_t current_bytes = 0;
    std::vector<ByteRange> stale;
  };

  // Adopts host memory.
  Storage(std::shared_ptr<std::byte> host, int64_t capacity_bytes);
  // For a result whose only copy is on `device`.
  Storage(const Device* device, std::shared_ptr<DeviceCopy> copy, int64_t capacity_bytes);

  int64_t capacity_bytes() const { return capacity_bytes_; }

  // If only a device has the bytes, the first call downloads them, and they stay on the host.
  absl::StatusOr<HostBytes> OnHost();
  bool on_host() const;

  // Counts one job's wish for its first `bytes`, and returns whether Rearrange() is due. A new
  // matrix needs two products, so one that is used once is left as it is. To change the layout back
  // takes wishes worth several conversions, so jobs that disagree do not convert it back and forth.
  bool Vote(const LayoutWish& wish, int64_t bytes);
  // Converts about `most_bytes` more, in place, and returns how many that was. It is 0 if nothing
  // is left to do, and while anyone holds the bytes.
  int64_t Rearrange(const LayoutWish& wish, int64_t bytes, int64_t most_bytes);

  // The next three are for the storage's one owner, which calls them one at a time, once the bytes
  // are on the host. Readers go on meanwhile.
  //
  // Adds uninitialized bytes at the end, for the owner to fill. False if there is no room.
  bool Grow(int64_t capacity_bytes);
  // Grows by changing to other memory, which starts with the same elements, row-major. Returns the
  // old memory, which readers may still hold, in a form that AttachTo() takes.
  std::shared_ptr<std::byte> MoveTo(std::shared_ptr<std::byte> host, int64_t capacity_bytes);
  // Drops bytes that nobody reads any more. If their memory could be freed, returns how many bytes
  // are left: the new capacity, with the rest of an interleaved group that it cuts.
  std::optional<int64_t> Truncate(int64_t capacity_bytes);

  // Records that these bytes were overwritten on the host, while no job could read the storage.
  void MarkStale(std::span<const ByteRange> ranges);

  Replica ReplicaOn(const Device* device) const;
  // Null if `device` holds no copy.
  std::shared_ptr<DeviceCopy> CopyOn(const Device* device) const { return ReplicaOn(device).copy; }
  void SetReplica(const Device* device, Replica replica);
  // Forgets the copy on `device` unless it is the only one. Returns whether it is gone.
  bool DropCopy(const Device* device);

 private:
  static constexpr float kQuorum = 6;

  // How many groups the wish would add, or if negative, remove.
  int64_t GroupsToChange(const LayoutWish& wish, int64_t bytes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<int64_t> capacity_bytes_;
  mutable Mutex mutex_;
  // An empty tensor may be on the host and yet have no memory.
  bool on_host_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<std::byte> host_ ABSL_GUARDED_BY(mutex_);
  Interleaving interleaving_ ABSL_GUARDED_BY(mutex_);  // of `host_`
  // Above 0 for interleaving, and below 0 against.
  float votes_ ABSL_GUARDED_BY(mutex_) = kQuorum - 1.5F;
  std::map<const Device*, Replica> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
