#include "kernels/runtime/storage.h"

#include <algorithm>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

Storage::Storage(std::shared_ptr<std::byte> host, int64_t capacity_bytes, StorageLayout layout)
    : capacity_bytes_(capacity_bytes),
      layout_(layout),
      on_host_(true),
      host_(Attachable(std::move(host))) {}

Storage::Storage(const Device* device, std::shared_ptr<DeviceCopy> copy, int64_t capacity_bytes)
    : capacity_bytes_(capacity_bytes),
      on_host_(false),
      copies_{{device, {std::move(copy), capacity_bytes}}} {}

absl::StatusOr<std::shared_ptr<std::byte>> Storage::HostBytes() {
  MutexLock lock(mutex_);
  if (on_host_) return host_;
  // Another device's copy is made from the host's, so this is the only one.
  HP_DCHECK(copies_.size() == 1);
  const auto [copy, bytes] = copies_.begin()->second;
  lock.Unlock();
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> downloaded, AllocateBytes(bytes));
  HP_RETURN_IF_ERROR(copy->Download(downloaded.get(), bytes));
  lock.Lock();
  // Another thread may have downloaded them meanwhile.
  if (!std::exchange(on_host_, true)) host_ = Attachable(std::move(downloaded));
  return host_;
}

bool Storage::on_host() const {
  const MutexLock lock(mutex_);
  return on_host_;
}

bool Storage::Grow(int64_t capacity_bytes) {
  const MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes >= capacity_bytes_);
  if (!ResizeInPlace(host_, capacity_bytes)) return false;
  capacity_bytes_ = capacity_bytes;
  return true;
}

std::shared_ptr<std::byte> Storage::MoveTo(std::shared_ptr<std::byte> host,
                                           int64_t capacity_bytes) {
  const MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes >= capacity_bytes_);
  capacity_bytes_ = capacity_bytes;
  return std::exchange(host_, Attachable(std::move(host)));
}

bool Storage::Truncate(int64_t capacity_bytes) {
  MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes <= capacity_bytes_);
  capacity_bytes_ = capacity_bytes;
  for (auto& [device, replica] : copies_) {
    replica.current_bytes = std::min(replica.current_bytes, capacity_bytes);
  }
  const std::shared_ptr<std::byte> host = host_;
  lock.Unlock();  // returning many pages is slow
  return ResizeInPlace(host, capacity_bytes);
}

Storage::Replica Storage::ReplicaOn(const Device* device) const {
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  return found == copies_.end() ? Replica{} : found->second;
}

void Storage::SetReplica(const Device* device, Replica replica) {
  const MutexLock lock(mutex_);
  HP_DCHECK(replica.current_bytes <= capacity_bytes_);
  std::swap(copies_[device], replica);  // so that an older copy is freed outside the lock
}

bool Storage::DropCopy(const Device* device) {
  std::shared_ptr<DeviceCopy> dropped;  // freed outside the lock
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  if (found == copies_.end()) return true;
  if (!on_host_ && copies_.size() == 1) return false;
  dropped = std::move(found->second.copy);
  copies_.erase(found);
  return true;
}

}  // namespace halfpipe
