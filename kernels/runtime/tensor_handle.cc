#include "kernels/runtime/tensor_handle.h"

#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {

TensorHandle::TensorHandle(const Tensor& host)
    : type_(host.type()), storage_(std::make_shared<Storage>(host.shared_data(), host.bytes())) {}

TensorHandle::TensorHandle(TensorType type, std::shared_ptr<Storage> storage)
    : type_(std::move(type)), storage_(std::move(storage)) {
  HP_DCHECK(type_.bytes() <= storage_->capacity_bytes());
}

absl::StatusOr<Tensor> TensorHandle::Host() const {
  HP_ASSIGN_OR_RETURN(HostBytes bytes, storage_->OnHost());
  if (bytes.is_row_major()) return Tensor(type_, std::move(bytes.data));
  HP_ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(type_));
  bytes.Read(0, copy.bytes(), copy.mutable_data());
  return copy;
}

TensorHandle TensorHandle::Prefix(TensorType type) const {
  HP_DCHECK(type.dtype == type_.dtype && type.elements() <= type_.elements());
  return {std::move(type), storage_};
}

}  // namespace halfpipe
