// kernel/platform.h for the host.
#pragma once

#include "kernels/cuda/kernel/abi.h"
#include "kernels/cuda/testing/host_thread.h"
#include "kernels/ops/bodies.h"

#define HP_KERNEL static
#define HP_DEVICE inline
#define HP_DEVICE_CALL inline
#define HP_PARAMETER const
// A static can stand in for shared memory, because blocks run one after another.
#define HP_SHARED static
#define HP_UNROLL

namespace halfpipe::kernel {

inline const HostThread* host_thread = nullptr;

inline int ThreadInBlock() { return host_thread->thread; }
inline Word BlockInGrid() { return host_thread->block; }
inline Word BlockCount() { return host_thread->blocks; }
inline void SyncBlock() { host_thread->sync_block(); }

inline Word Exchange(Word value, int mask) { return host_thread->exchange(value, mask); }
inline float Exchange(float value, int mask) {
  return bodies::FromBits(static_cast<unsigned>(Exchange(Word{bodies::BitsOf(value)}, mask)));
}

template <typename T>
T& Global(Word address) {
  host_thread->check_access(address, sizeof(T), alignof(T));
  return *reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline bool Claim(unsigned& flag) { return __atomic_exchange_n(&flag, 1U, __ATOMIC_RELAXED) == 0; }

// Scaling by 2^112 moves between the two exponent biases, for subnormals too.
inline float WidenF16(unsigned short bits) {
  const unsigned magnitude = (bits & 0x7fffU) << 13;
  const float size = (bits & 0x7c00U) == 0x7c00U ? bodies::FromBits(magnitude | 0x7f800000U)
                                                 : bodies::FromBits(magnitude) * 0x1p112F;
  return bits >> 15 != 0 ? -size : size;
}

// Like the GPU's conversions, these two turn every NaN into the canonical one.
inline unsigned short NarrowF16(float value) {
  if (__builtin_isnan(value)) return 0x7fff;
  const unsigned bits = bodies::BitsOf(bodies::RoundToF16(value) * 0x1p-112F);
  return (bits >> 16 & 0x8000U) | (bits >> 13 & 0x7fffU);
}

inline unsigned short NarrowBf16(float value) {
  return __builtin_isnan(value) ? 0x7fff : bodies::BitsOf(bodies::RoundToBf16(value)) >> 16;
}

template <auto kKernel>
struct HostEntry;

template <typename Parameter, void (*kKernel)(Parameter)>
struct HostEntry<kKernel> {
  static_assert(sizeof(Parameter) <= 4096, "a launch carries at most 4 KiB");

  static void Run(const HostThread* host, const void* parameter) {
    host_thread = host;
    kKernel(*static_cast<const Parameter*>(parameter));
  }
  static constexpr HostKernel kValue = {Run, sizeof(Parameter)};
};

}  // namespace halfpipe::kernel
