// From a DType known at run time to its C++ type.
#pragma once

#include <cstdint>

#include "halfpipe/dtype.h"
#include "halfpipe/half.h"

namespace halfpipe {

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
    case DType::kBool:
      break;
  }
  return visitor(bool{});
}

}  // namespace halfpipe
