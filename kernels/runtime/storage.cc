#include "kernels/runtime/storage.h"

#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

Storage::Storage(std::shared_ptr<std::byte> host, int64_t capacity_bytes, StorageLayout layout)
    : capacity_bytes_(capacity_bytes), layout_(layout), on_host_(true), host_(std::move(host)) {}

Storage::Storage(const Device* device, std::shared_ptr<DeviceCopy> copy, int64_t capacity_bytes)
    : capacity_bytes_(capacity_bytes), on_host_(false), copies_{{device, std::move(copy)}} {}

absl::StatusOr<std::shared_ptr<std::byte>> Storage::HostBytes() {
  MutexLock lock(mutex_);
  if (on_host_) return host_;
  HP_DCHECK(!copies_.empty());
  const std::shared_ptr<DeviceCopy> copy = copies_.begin()->second;
  lock.Unlock();
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> downloaded, AllocateBytes(capacity_bytes_));
  HP_RETURN_IF_ERROR(copy->Download(downloaded.get(), capacity_bytes_));
  lock.Lock();
  // Another thread may have downloaded them meanwhile.
  if (!std::exchange(on_host_, true)) host_ = std::move(downloaded);
  return host_;
}

bool Storage::on_host() const {
  const MutexLock lock(mutex_);
  return on_host_;
}

std::shared_ptr<DeviceCopy> Storage::CopyOn(const Device* device) const {
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  return found == copies_.end() ? nullptr : found->second;
}

void Storage::AddCopy(const Device* device, std::shared_ptr<DeviceCopy> copy) {
  const MutexLock lock(mutex_);
  copies_[device].swap(copy);  // so that an older copy is freed outside the lock
}

bool Storage::DropCopy(const Device* device) {
  std::shared_ptr<DeviceCopy> dropped;  // freed outside the lock
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  if (found == copies_.end()) return true;
  if (!on_host_ && copies_.size() == 1) return false;
  dropped = std::move(found->second);
  copies_.erase(found);
  return true;
}

}  // namespace halfpipe
