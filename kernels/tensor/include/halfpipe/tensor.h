// A dense row-major tensor in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "halfpipe/dtype.h"

namespace halfpipe {

// Copies share their elements. Whoever allocates a tensor fills it before anyone else reads it.
class Tensor {
 public:
  // An empty f32[0].
  Tensor() = default;
  // Adopts `type.bytes()` bytes that are aligned for `type.dtype`.
  Tensor(TensorType type, std::shared_ptr<std::byte> data)
      : type_(std::move(type)), data_(std::move(data)) {}

  // The elements are not initialized.
  static absl::StatusOr<Tensor> Allocate(TensorType type);
  // Copies little-endian elements.
  static absl::StatusOr<Tensor> FromBytes(TensorType type, std::span<const std::byte> bytes);
  // Rounds each value once. Refuses a value that an integer or bool type cannot hold.
  static absl::StatusOr<Tensor> FromValues(TensorType type, std::span<const double> values);

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int64_t elements() const { return type_.elements(); }
  int64_t bytes() const { return type_.bytes(); }
  const std::byte* data() const { return data_.get(); }
  std::byte* mutable_data() { return data_.get(); }
  // data() as a pointer that keeps the elements alive.
  const std::shared_ptr<std::byte>& shared_data() const { return data_; }

  // `T` is the C++ type of dtype(): Half, BFloat16, float, int32_t, int64_t, bool, uint8_t or
  // int8_t.
  template <typename T>
  std::span<const T> view() const {
    return {reinterpret_cast<const T*>(data()), static_cast<size_t>(elements())};
  }
  template <typename T>
  std::span<T> mutable_view() {
    return {reinterpret_cast<T*>(mutable_data()), static_cast<size_t>(elements())};
  }

  // The element at a row-major index.
  double ValueAt(int64_t index) const;
  // A view of the elements from row-major index `first` on, as many as `shape` holds. They must lie
  // within this tensor.
  Tensor Slice(int64_t first, Shape shape) const;

 private:
  TensorType type_{DType::kF32, {0}};
  std::shared_ptr<std::byte> data_;
};

}  // namespace halfpipe
