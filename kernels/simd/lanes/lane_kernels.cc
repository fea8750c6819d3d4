#include "kernels/simd/lanes/lane_kernels.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>

#include "halfpipe/convert.h"
#include "halfpipe/half.h"
#include "hwy/targets.h"
#include "kernels/simd/lanes/families.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::simd {
namespace {

template <typename To, typename From>
void ConvertKernel(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  const auto size = static_cast<size_t>(count);
  if constexpr (std::is_same_v<To, From>) {
    if (size > 0) std::memmove(out, a, size * sizeof(To));
  } else {
    Convert({static_cast<const From*>(a), size}, std::span(static_cast<To*>(out), size));
  }
}

// Uses scalar loads. They match or beat gather instructions on Zen 3 and Ice Lake, and unlike
// gathers are not slowed by microcode updates.
template <typename T>
void LookUp(const T* in, const uint16_t* table, T* out, size_t count) {
  // `volatile` keeps the 16-bit stores separate. The compiler would otherwise pack them into wider
  // ones, which takes more instructions than it saves.
  volatile auto* results = reinterpret_cast<uint16_t*>(out);
  size_t i = 0;
#pragma GCC unroll 8
  for (; i + 2 <= count; i += 2) {
    uint32_t keys;
    std::memcpy(&keys, in + i, sizeof keys);
    results[i] = table[keys & 0xffff];
    results[i + 1] = table[keys >> 16];
  }
  if (i < count) results[i] = table[in[i].bits()];
}

// `In` and `Out` are T or float.
template <typename T, typename Out, typename In>
void LookupKernel(void* out, const void* a, const void* b, const void* /*c*/, int64_t count) {
  const auto* table = static_cast<const uint16_t*>(b);
  std::array<T, 512> buffer;
  for (size_t start = 0; start < static_cast<size_t>(count); start += buffer.size()) {
    const size_t size = std::min(buffer.size(), static_cast<size_t>(count) - start);
    const std::span from(static_cast<const In*>(a) + start, size);
    const std::span to(static_cast<Out*>(out) + start, size);
    const T* keys = buffer.data();
    if constexpr (std::is_same_v<In, T>) {
      keys = from.data();
    } else {
      Convert(from, buffer);
    }
    if constexpr (std::is_same_v<Out, T>) {
      LookUp(keys, table, to.data(), size);
    } else {
      LookUp(keys, table, buffer.data(), size);
      Convert(buffer, to);
    }
  }
}

template <typename T>
LaneKernel LookupKernelOf(Form own, Form out, Form in) {
  if (out == own && in == own) return LookupKernel<T, T, T>;
  if (out == own && in == Form::kLanes) return LookupKernel<T, T, float>;
  if (out == Form::kLanes && in == own) return LookupKernel<T, float, T>;
  return out == Form::kLanes && in == Form::kLanes ? LookupKernel<T, float, float> : nullptr;
}

}  // namespace

LaneKernel FindOpKernel(Op op, Form out, std::array<Form, 3> operands) {
  const LaneKernel kernel = FindFloatKernel(op, out, operands);
  return kernel != nullptr ? kernel : FindIntegerKernel(op, out, operands);
}

LaneKernel FindLookupKernel(DType dtype, Form out, Form in) {
  return VisitHalfType(dtype, [&]<typename T>(T) {
    return LookupKernelOf<T>(std::is_same_v<T, Half> ? Form::kF16 : Form::kBf16, out, in);
  });
}

LaneKernel FindLoadKernel(DType dtype) {
  if (!IsFloat(dtype)) return FindIntegerLoadKernel(dtype);
  return VisitFloatType(dtype, []<typename T>(T) -> LaneKernel { return ConvertKernel<float, T>; });
}

LaneKernel FindStoreKernel(DType dtype) {
  if (!IsFloat(dtype)) return FindIntegerStoreKernel(dtype);
  return VisitFloatType(dtype, []<typename T>(T) -> LaneKernel { return ConvertKernel<T, float>; });
}

ReduceKernel FindReduceKernel(Op op) {
  const ReduceKernel kernel = FindFloatReduceKernel(op);
  return kernel != nullptr ? kernel : FindIntegerReduceKernel(op);
}

std::string InstructionSet() {
  // Highway gives better targets lower bits, so the lowest set bit is the target in use.
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);
}

}  // namespace halfpipe::simd
