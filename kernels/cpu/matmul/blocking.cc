#include "kernels/cpu/matmul/blocking.h"

#include <unistd.h>

#include <algorithm>

#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {

const CacheFloats& Caches() {
  // The clamp also covers systems on which sysconf() does not know the size and returns 0.
  const auto floats = [](int cache, int64_t least_bytes, int64_t most_bytes) {
    return std::clamp<int64_t>(sysconf(cache), least_bytes, most_bytes) / int64_t{sizeof(float)};
  };
  static const CacheFloats caches = {floats(_SC_LEVEL1_DCACHE_SIZE, 32 << 10, 128 << 10),
                                     floats(_SC_LEVEL2_CACHE_SIZE, 512 << 10, 2 << 20)};
  return caches;
}

int64_t PanelColumns() {
  const simd::Microkernels& micro = simd::BestMicrokernels();
  return micro.max_vectors * micro.lanes;
}

bool IsBatchOfSmallProducts(const Batch& shape) {
  constexpr int64_t kMostFloats = 4096;
  const auto& [a, b, rows, columns, depth] = shape.first;
  return shape.count > 1 && depth <= kMostFloats / (rows + columns);
}

Tiling PanelTiling() {
  return {.most_elements = Caches().l2 * 2 / 5, .column_step = PanelColumns()};
}

absl::StatusOr<float*> PackingScratch(int64_t floats) {
  thread_local Scratch scratch;
  return scratch.Get<float>(floats);
}

}  // namespace halfpipe::cpu
