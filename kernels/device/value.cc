#include "kernels/device/value.h"

#include <utility>

#include "kernels/tensor/status_macros.h"

namespace halfpipe {

Value::Value(Tensor host) : type_(host.type()), host_(std::move(host)) {}

Value::Value(TensorType type, const Device* device, std::shared_ptr<DeviceCopy> copy)
    : type_(std::move(type)), copies_{{device, std::move(copy)}} {}

absl::StatusOr<Tensor> Value::Host() {
  std::unique_lock lock(mutex_);
  if (host_) return *host_;
  const std::shared_ptr<DeviceCopy> copy = copies_.begin()->second;
  lock.unlock();
  HP_ASSIGN_OR_RETURN(Tensor downloaded, copy->Download(type_));
  lock.lock();
  if (!host_) host_ = std::move(downloaded);
  return *host_;
}

bool Value::on_host() const {
  const std::lock_guard lock(mutex_);
  return host_.has_value();
}

std::shared_ptr<DeviceCopy> Value::CopyOn(const Device* device) const {
  const std::lock_guard lock(mutex_);
  const auto found = copies_.find(device);
  return found == copies_.end() ? nullptr : found->second;
}

void Value::AddCopy(const Device* device, std::shared_ptr<DeviceCopy> copy) {
  const std::lock_guard lock(mutex_);
  copies_[device].swap(copy);
}

bool Value::DropCopy(const Device* device) {
  std::shared_ptr<DeviceCopy> dropped;  // freed outside the lock
  const std::lock_guard lock(mutex_);
  const auto found = copies_.find(device);
  if (found == copies_.end()) return true;
  if (!host_ && copies_.size() == 1) return false;
  dropped = std::move(found->second);
  copies_.erase(found);
  return true;
}

}  // namespace halfpipe
