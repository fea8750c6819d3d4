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
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> bytes, storage_->HostBytes());
  switch (storage_->layout()) {
    case StorageLayout::kRowMajor:
      return Tensor(type_, std::move(bytes));
  }
  HP_UNREACHABLE();
}

TensorHandle TensorHandle::Prefix(TensorType type) const {
  HP_DCHECK(type.dtype == type_.dtype && type.elements() <= type_.elements());
  switch (storage_->layout()) {
    case StorageLayout::kRowMajor:
      return {std::move(type), storage_};
  }
  HP_UNREACHABLE();
}

}  // namespace halfpipe
