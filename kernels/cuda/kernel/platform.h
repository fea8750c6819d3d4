// All that kernels need from the GPU itself.
#pragma once

#include "kernels/cuda/kernel/abi.h"
#include "kernels/ops/bodies.h"

#define HP_KERNEL extern "C" __global__ __launch_bounds__(halfpipe::kernel::kBlockThreads)
// Limits the registers, so that a multiprocessor holds `blocks` blocks of `threads` threads.
#define HP_BOUNDED_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks)
#define HP_DEVICE __device__ __forceinline__
#define HP_DEVICE_CALL __device__ __noinline__
#define HP_PARAMETER const __grid_constant__
#define HP_SHARED __shared__
#define HP_UNROLL _Pragma("unroll")
#define HP_NO_UNROLL _Pragma("unroll 1")

namespace halfpipe::kernel {

HP_DEVICE int ThreadInBlock() { return threadIdx.x; }
HP_DEVICE Word BlockInGrid() { return blockIdx.x; }
HP_DEVICE Word BlockCount() { return gridDim.x; }
HP_DEVICE void SyncBlock() { __syncthreads(); }

// A butterfly shuffle: returns the value of the thread whose number is this one's XOR `mask`. The
// whole warp must call it.
template <typename T>
HP_DEVICE T Exchange(T value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

template <typename T>
HP_DEVICE T& Global(Word address) {
  return *static_cast<T*>(__cvta_global_to_generic(address));
}

// Sets a flag, and is true for the one thread that found it clear.
HP_DEVICE bool Claim(unsigned& flag) { return atomicExch(&flag, 1U) == 0; }

// Returns the counter's earlier value.
HP_DEVICE int AddAtomically(int& counter, int amount) { return atomicAdd(&counter, amount); }

// For sm_80 and later. -0 is less than 0.
HP_DEVICE float MaximumOrNan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

HP_DEVICE float MinimumOrNan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

HP_DEVICE float WidenF16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HP_DEVICE unsigned short NarrowF16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

HP_DEVICE unsigned short NarrowBf16(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return bodies::BitsOf(bodies::RoundToBf16(value)) >> 16;
#endif
}

}  // namespace halfpipe::kernel
