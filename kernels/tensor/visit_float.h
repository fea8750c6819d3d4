// From a float DType known at run time to its C++ type.
#pragma once

#include "halfpipe/dtype.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"

namespace halfpipe {

// Calls `visitor` with a zero of type Half, BFloat16 or float. Any other `dtype` aborts.
template <typename Visitor>
decltype(auto) VisitFloatType(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::kF16:
      return visitor(Half{});
    case DType::kBf16:
      return visitor(BFloat16{});
    case DType::kF32:
      return visitor(float{});
    case DType::kI32:
    case DType::kI64:
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

}  // namespace halfpipe
