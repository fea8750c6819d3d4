#include "halfpipe/tensor.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <string>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"
#include "kernels/tensor/visit.h"

namespace halfpipe {
namespace {

template <typename T>
bool CanHold(double value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value == 0 || value == 1;
  } else if constexpr (std::is_integral_v<T>) {
    // The upper limit is exclusive, because a double cannot represent the largest i64.
    constexpr auto kLowest = static_cast<double>(std::numeric_limits<T>::min());
    constexpr auto kEnd = static_cast<double>(uint64_t{1} << std::numeric_limits<T>::digits);
    return value >= kLowest && value < kEnd && value == std::trunc(value);
  } else {
    return true;
  }
}

std::string ExactText(double value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <typename T>
absl::Status Fill(std::span<const double> values, Tensor& tensor) {
  const std::span<T> elements = tensor.mutable_view<T>();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!CanHold<T>(values[i])) {
      return absl::InvalidArgumentError(absl::StrCat(DTypeName(tensor.dtype()), " cannot hold ",
                                                     ExactText(values[i]), ", at index ", i));
    }
    elements[i] = static_cast<T>(values[i]);
  }
  return absl::OkStatus();
}

absl::Status CheckCount(const TensorType& type, int64_t wanted, size_t given,
                        absl::string_view unit) {
  if (std::cmp_equal(wanted, given)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(type.ToString(), " takes ", wanted, " ", unit, ", not ", given));
}

}  // namespace

absl::StatusOr<Tensor> Tensor::Allocate(TensorType type) {
  HP_RETURN_IF_ERROR(CheckShape(type.shape));
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> data, AllocateBytes(type.bytes()));
  return Tensor(std::move(type), std::move(data));
}

absl::StatusOr<Tensor> Tensor::FromBytes(TensorType type, std::span<const std::byte> bytes) {
  static_assert(std::endian::native == std::endian::little);
  HP_RETURN_IF_ERROR(CheckShape(type.shape));
  HP_RETURN_IF_ERROR(CheckCount(type, type.bytes(), bytes.size(), "bytes"));
  HP_ASSIGN_OR_RETURN(Tensor tensor, Allocate(std::move(type)));
  if (tensor.dtype() == DType::kBool) {
    // Normalizes to 0 or 1, because reading any other byte as a bool is undefined behavior.
    std::transform(bytes.begin(), bytes.end(), tensor.mutable_view<bool>().begin(),
                   [](std::byte byte) { return byte != std::byte{0}; });
  } else {
    std::copy(bytes.begin(), bytes.end(), tensor.mutable_data());
  }
  return tensor;
}

absl::StatusOr<Tensor> Tensor::FromValues(TensorType type, std::span<const double> values) {
  HP_RETURN_IF_ERROR(CheckShape(type.shape));
  HP_RETURN_IF_ERROR(CheckCount(type, type.elements(), values.size(), "values"));
  HP_ASSIGN_OR_RETURN(Tensor tensor, Allocate(std::move(type)));
  HP_RETURN_IF_ERROR(
      VisitDType(tensor.dtype(), [&]<typename T>(T) { return Fill<T>(values, tensor); }));
  return tensor;
}

double Tensor::ValueAt(int64_t index) const {
  HP_DCHECK(index >= 0 && index < elements());
  return VisitDType(dtype(), [&]<typename T>(T) {
    return static_cast<double>(reinterpret_cast<const T*>(data())[index]);
  });
}

Tensor Tensor::Slice(int64_t first, Shape shape) const {
  HP_DCHECK(first >= 0 && first + ElementCount(shape) <= elements());
  return {TensorType{dtype(), std::move(shape)},
          std::shared_ptr<std::byte>(data_, data_.get() + first * SizeOf(dtype()))};
}

}  // namespace halfpipe
