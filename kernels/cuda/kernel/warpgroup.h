// Hopper's asynchronous instructions: the tensor memory accelerator (TMA), which copies tiles, the
// barriers that count its bytes, and wgmma, with which four warps multiply from shared memory.
#pragma once

#include "kernels/cuda/kernel/product_abi.h"
#include "kernels/cuda/kernel/tensor_core.h"

namespace halfpipe::kernel {

inline constexpr int kWarpgroupThreads = 4 * kWarpThreads;

// A phase of such a barrier ends after one ExpectBytes() and the copies of those bytes. Other
// threads may use the barriers after a SyncBlock().
HP_DEVICE void InitCopyBarriers(SharedAddress first, int count) {
  for (int i = 0; i < count; ++i) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(first + i * kBarrierBytes)
                 : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

HP_DEVICE void PrefetchMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

HP_DEVICE void ExpectBytes(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the barrier's latest phase whose number has this parity.
HP_DEVICE void AwaitPhase(SharedAddress barrier, int parity) {
  unsigned ended = 0;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(ended)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (ended == 0);
}

// Starts to copy the map's box at these coordinates, with zeros for whatever is beyond the tensor.
HP_DEVICE void CopyBox(SharedAddress target, const TensorMap& map, int x, int y, int z,
                       SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

// Describes an operand of wgmma in panels of 128-byte rows with TMA's 128-byte swizzle.
HP_DEVICE unsigned long long MatrixDescriptor(SharedAddress start, int panel_bytes) {
  constexpr unsigned long long kEightRowsBytes = 8 * kTileRowBytes;
  constexpr unsigned long long kSwizzle128 = 1;
  // Addresses and strides count 16 bytes.
  return (start >> 4 & 0x3fff) | static_cast<unsigned long long>(panel_bytes >> 4) << 16 |
         (kEightRowsBytes >> 4) << 32 | kSwizzle128 << 62;
}

// Compiler barrier. It keeps other uses of the sums on their side of the wgmma fences and waits,
// which do not name the registers that they protect.
template <int kFragments>
HP_DEVICE void PinSums(float (&sums)[kFragments][4]) {
  HP_UNROLL
  for (auto& four : sums) {
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
  }
}

// These two enclose a group of WarpgroupMultiplyAdd().
HP_DEVICE void BeginMultiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HP_DEVICE void CommitMultiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `kPending` groups.
template <int kPending>
HP_DEVICE void AwaitMultiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define HP_FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HP_SECOND_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define HP_4_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define HP_16_SUMS(i) HP_4_SUMS(i), HP_4_SUMS((i) + 1), HP_4_SUMS((i) + 2), HP_4_SUMS((i) + 3)
#define HP_64_SUMS(i) HP_16_SUMS(i), HP_16_SUMS((i) + 4), HP_16_SUMS((i) + 8), HP_16_SUMS((i) + 12)
#define HP_FACTORS "l"(a), "l"(b), "n"(kLeftAlongDepth ? 0 : 1), "n"(kRightAlongDepth ? 0 : 1)
#define HP_WGMMA(type)                                                                       \
  if constexpr (kFragments == 16) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                \
                 " {" HP_FIRST_64 "}, %64, %65, 1, 1, 1, %66, %67;"                          \
                 : HP_64_SUMS(0) : HP_FACTORS);                                              \
  } else {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type                \
                 " {" HP_FIRST_64 ", " HP_SECOND_64 "}, %128, %129, 1, 1, 1, %130, %131;"    \
                 : HP_64_SUMS(0), HP_64_SUMS(16) : HP_FACTORS);                              \
  }
// clang-format on

// Starts sums[64, N] += a[64, 16] * b[16, N], for an N of 128 or 256. Each warp of the warpgroup
// has 16 of the rows, as fragments like those of MultiplyAdd().
template <typename Type, bool kLeftAlongDepth, bool kRightAlongDepth, int kFragments>
HP_DEVICE void WarpgroupMultiplyAdd(float (&sums)[kFragments][4], unsigned long long a,
                                    unsigned long long b) {
  static_assert(kFragments == 16 || kFragments == 32);
  if constexpr (kIsBf16<Type>) {
    HP_WGMMA("bf16")
  } else {
    HP_WGMMA("f16")
  }
}

}  // namespace halfpipe::kernel
