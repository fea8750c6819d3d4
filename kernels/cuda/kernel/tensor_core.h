// The instructions of sm_80 and later that feed and drive tensor cores, one warp at a time.
#pragma once

#include "kernels/cuda/kernel/lanes.h"

namespace halfpipe::kernel {

// An address in the block's shared memory.
using SharedAddress = unsigned;

inline constexpr int kChunkBytes = 16;

// The start of the launch's dynamic shared memory, in a kernel that has no other.
HP_DEVICE SharedAddress DynamicShared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared));
}

template <typename T>
HP_DEVICE T& Shared(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

HP_DEVICE void StorePair(SharedAddress target, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(target), "f"(first), "f"(second)
               : "memory");
}

HP_DEVICE void SyncWarp() { __syncwarp(); }

// Starts to copy a chunk, of which only the first `bytes` are read, and the rest become zero. Both
// addresses are multiples of kChunkBytes.
HP_DEVICE void CopyAsync(SharedAddress target, Word source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// Makes one group of the copies that this thread has started since the last call.
HP_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest `kPending` of this thread's groups have landed. Other threads see
// them after a barrier.
template <int kPending>
HP_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the addresses of the rows
// of matrix i. In `pairs[i]`, lane l gets columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4 of that
// matrix, or of its transpose.
template <bool kTransposed>
HP_DEVICE void LoadMatrices(unsigned (&pairs)[4], SharedAddress row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  }
}

template <typename Type>
inline constexpr bool kIsBf16 = false;
template <>
inline constexpr bool kIsBf16<Bf16> = true;

// sums[16, 8] += a[16, 16] * b[16, 8], across a warp. With r = lane / 4 and c = 2 (lane % 4), a
// lane holds pairs of neighbours that start at
//   a     [r, c], [r + 8, c], [r, c + 8], [r + 8, c + 8], along K
//   b     [c, r], [c + 8, r], along K
//   sums  [r, c], [r + 8, c], along N
template <typename Type>
HP_DEVICE void MultiplyAdd(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define HP_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBf16<Type>) {
    HP_MMA("bf16");
  } else {
    HP_MMA("f16");
  }
#undef HP_MMA
}

}  // namespace halfpipe::kernel
