// A logical tensor: a type and a shape over a Storage, on whichever device that is.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/runtime/storage.h"

namespace halfpipe {

// Immutable and cheap to copy. Its elements are the first ones of its storage, so handles of
// different shapes and lengths can share one storage, and with it the copies on devices.
class TensorHandle {
 public:
  // A null handle, which has no storage.
  TensorHandle() = default;
  // Shares the tensor's memory.
  explicit TensorHandle(const Tensor& host);
  TensorHandle(TensorType type, std::shared_ptr<Storage> storage);

  explicit operator bool() const { return storage_ != nullptr; }
  const TensorType& type() const { return type_; }
  const std::shared_ptr<Storage>& storage() const { return storage_; }

  // The elements on the host, in row-major order. It may block, to download them. It copies
  // interleaved ones, so whoever may meet a large weight reads Storage::OnHost() piece by piece.
  absl::StatusOr<Tensor> Host() const;

  // The leading elements in row-major order, as many as `type` holds, over the same storage.
  TensorHandle Prefix(TensorType type) const;

  // Whether both are the same tensor, and not merely equal ones.
  friend bool operator==(const TensorHandle&, const TensorHandle&) = default;

 private:
  TensorType type_;
  std::shared_ptr<Storage> storage_;
};

}  // namespace halfpipe
