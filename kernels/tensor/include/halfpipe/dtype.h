// Element types and shapes.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

enum class DType : uint8_t { kF16, kBf16, kF32, kI32, kI64, kBool, kU8, kI8 };

// These switch over every type, so that a new one does not compile until each has decided on it.

// Whether it is a 16-bit float.
constexpr bool IsHalf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
    case DType::kBf16:
      return true;
    case DType::kF32:
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  return false;
}

constexpr bool IsFloat(DType dtype) {
  switch (dtype) {
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      return true;
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  return false;
}

// False for bool.
constexpr bool IsInteger(DType dtype) {
  switch (dtype) {
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
      return true;
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
    case DType::kBool:
      break;
  }
  return false;
}

// Whether it is an 8-bit integer. These are types to store and move; arithmetic sees them as i32.
constexpr bool IsByte(DType dtype) { return dtype == DType::kU8 || dtype == DType::kI8; }

// Bytes in one element.
constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8:
    case DType::kI8:
      return 1;
    case DType::kF16:
    case DType::kBf16:
      return 2;
    case DType::kI64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      break;
  }
  return 4;
}

// "f16", "bf16", "f32", "i32", "i64", "bool", "u8" or "i8".
absl::string_view DTypeName(DType dtype);
// Accepts those names and the usual aliases, such as "float16" and "half", in any letter case.
absl::StatusOr<DType> ParseDType(absl::string_view name);

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

using Shape = absl::InlinedVector<int64_t, kMaxRank>;

// Refuses a negative size, a rank above kMaxRank, and sizes whose product, zeros left out, is
// above kMaxElements. No arithmetic on the sizes of an accepted shape overflows.
absl::Status CheckShape(const Shape& shape);

inline int64_t ElementCount(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

// A tensor without its elements.
struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int64_t elements() const { return ElementCount(shape); }
  int64_t bytes() const { return elements() * SizeOf(dtype); }
  // As in "f16[2, 3]".
  std::string ToString() const;

  friend bool operator==(const TensorType&, const TensorType&) = default;
};

}  // namespace halfpipe
