// The list of all types, and the way from a DType known at run time to its C++ type.
#pragma once

#include <array>
#include <cstdint>

#include "halfpipe/dtype.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"

namespace halfpipe {

inline constexpr std::array kAllDTypes = {DType::kF16, DType::kBf16, DType::kF32, DType::kI32,
                                          DType::kI64, DType::kBool, DType::kU8,  DType::kI8};

// Calls `visitor` with a zero of the C++ type of `dtype`.
template <typename Visitor>
decltype(auto) VisitDType(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::kF16:
      return visitor(Half{});
    case DType::kBf16:
      return visitor(BFloat16{});
    case DType::kF32:
      return visitor(float{});
    case DType::kI32:
      return visitor(int32_t{});
    case DType::kI64:
      return visitor(int64_t{});
    case DType::kU8:
      return visitor(uint8_t{});
    case DType::kI8:
      return visitor(int8_t{});
    case DType::kBool:
      break;
  }
  return visitor(bool{});
}

// The same for a `dtype` that is f16 or bf16. Any other aborts.
template <typename Visitor>
decltype(auto) VisitHalfType(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::kF16:
      return visitor(Half{});
    case DType::kBf16:
      return visitor(BFloat16{});
    case DType::kF32:
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

// The same for one that may also be f32.
template <typename Visitor>
decltype(auto) VisitFloatType(DType dtype, Visitor visitor) {
  return dtype == DType::kF32 ? visitor(float{}) : VisitHalfType(dtype, visitor);
}

// The same for one that may also be u8 or i8: any type of which a product can read its factors.
template <typename Visitor>
decltype(auto) VisitFactorType(DType dtype, Visitor visitor) {
  if (dtype == DType::kU8) return visitor(uint8_t{});
  if (dtype == DType::kI8) return visitor(int8_t{});
  return VisitFloatType(dtype, visitor);
}

// A new type must join this switch, and then the value just past the list is a type.
static_assert(
    [] {
      auto next = static_cast<DType>(kAllDTypes.size());
      switch (next) {
        case DType::kF16:
        case DType::kBf16:
        case DType::kF32:
        case DType::kI32:
        case DType::kI64:
        case DType::kU8:
        case DType::kI8:
        case DType::kBool:
          return false;
      }
      return true;
    }(),
    "kAllDTypes lacks a type");

}  // namespace halfpipe
