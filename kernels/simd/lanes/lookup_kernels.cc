// Kernels that replace 16-bit floats by their entries in a table.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "halfpipe/convert.h"
#include "halfpipe/half.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/non_temporal.h"
#include "kernels/tensor/memory.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::simd {
namespace {

constexpr size_t kChunk = 256;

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
void LookupKernel(void* out, const void* a, const void* b, const void* /*c*/, int64_t count,
                  const Traffic& traffic) {
  const auto* table = static_cast<const uint16_t*>(b);
  PacedPrefetch ahead(traffic.prefetch, count / static_cast<int64_t>(kChunk) + 1);
  alignas(kCacheLineBytes) std::array<T, kChunk> buffer;
  for (size_t start = 0; start < static_cast<size_t>(count); start += kChunk) {
    ahead.Tick();
    const size_t size = std::min(kChunk, static_cast<size_t>(count) - start);
    const std::span from(static_cast<const In*>(a) + start, size);
    const std::span to(static_cast<Out*>(out) + start, size);
    const T* keys = buffer.data();
    if constexpr (std::is_same_v<In, T>) {
      keys = from.data();
    } else {
      Convert(from, buffer);
    }
    if constexpr (!std::is_same_v<Out, T>) {
      LookUp(keys, table, buffer.data(), size);
      Convert(buffer, to);
    } else if (traffic.non_temporal) {
      LookUp(keys, table, buffer.data(), size);
      NonTemporalCopy(std::as_writable_bytes(to).data(), std::as_bytes(std::span(buffer)).data(),
                      static_cast<int64_t>(to.size_bytes()));
    } else {
      LookUp(keys, table, to.data(), size);
    }
  }
}

}  // namespace

LaneKernel FindLookupKernel(DType dtype, Form out, Form in) {
  return VisitHalfType(dtype, [&]<typename T>(T) -> LaneKernel {
    const Form own = FormOf(dtype);
    if (out == own && in == own) return LookupKernel<T, T, T>;
    if (out == own && in == Form::kLanes) return LookupKernel<T, T, float>;
    if (out == Form::kLanes && in == own) return LookupKernel<T, float, T>;
    return out == Form::kLanes && in == Form::kLanes ? LookupKernel<T, float, float> : nullptr;
  });
}

}  // namespace halfpipe::simd
