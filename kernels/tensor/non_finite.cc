#include "kernels/tensor/non_finite.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

// `Bits` is the signed integer of the element's width.
template <typename Bits>
NonFinite CountByBits(Bits infinity, const std::byte* data, int64_t count, int64_t stride) {
  // Counters as narrow as the elements let the compiler vectorize without widening.
  constexpr int64_t kBlock = 1 << 14;
  NonFinite found;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    Bits nans = 0;
    Bits infinities = 0;
    for (int64_t i = begin; i < std::min(count, begin + kBlock); ++i) {
      Bits bits = 0;
      std::memcpy(&bits, data + i * stride * int64_t{sizeof(Bits)}, sizeof(Bits));
      bits &= std::numeric_limits<Bits>::max();
      nans += bits > infinity ? 1 : 0;
      infinities += bits == infinity ? 1 : 0;
    }
    found += {nans, infinities};
  }
  return found;
}

}  // namespace

uint32_t InfinityBits(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return 0x7c00;
    case DType::kBf16:
      return 0x7f80;
    case DType::kF32:
      return 0x7f80'0000;
    case DType::kI32:
    case DType::kI64:
    case DType::kBool:
    case DType::kU8:
    case DType::kI8:
      return 0;
  }
  HP_UNREACHABLE();
}

NonFinite CountNonFinite(DType dtype, const std::byte* data, int64_t count, int64_t stride) {
  const uint32_t infinity = InfinityBits(dtype);
  if (infinity == 0) return {};
  return IsHalf(dtype) ? CountByBits(static_cast<int16_t>(infinity), data, count, stride)
                       : CountByBits(static_cast<int32_t>(infinity), data, count, stride);
}

}  // namespace halfpipe
