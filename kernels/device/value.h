// An immutable tensor and the places that hold it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"

namespace halfpipe {

class Device;

// A tensor's elements in some device's memory.
class DeviceCopy {
 public:
  virtual ~DeviceCopy() = default;

  // Blocks. DATA_LOSS if the device is lost.
  virtual absl::StatusOr<Tensor> Download(const TensorType& type) const = 0;
};

// Thread-safe.
class Value {
 public:
  explicit Value(Tensor host);
  // A result whose only copy is on `device`.
  Value(TensorType type, const Device* device, std::shared_ptr<DeviceCopy> copy);

  const TensorType& type() const { return type_; }

  // Downloads the only copy at first use, and keeps the result.
  absl::StatusOr<Tensor> Host();
  bool on_host() const;

  // Null if `device` holds no copy.
  std::shared_ptr<DeviceCopy> CopyOn(const Device* device) const;
  void AddCopy(const Device* device, std::shared_ptr<DeviceCopy> copy);
  // Forgets the copy on `device` unless it is the only one. Returns whether it is gone.
  bool DropCopy(const Device* device);

 private:
  const TensorType type_;
  mutable std::mutex mutex_;
  std::optional<Tensor> host_;
  std::map<const Device*, std::shared_ptr<DeviceCopy>> copies_;
};

}  // namespace halfpipe
