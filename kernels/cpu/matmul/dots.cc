#include "kernels/cpu/matmul/dots.h"

#include <algorithm>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {

absl::StatusOr<float*> DotProducts(const simd::Matrix& a, const simd::Matrix& b, int64_t count,
                                   int64_t depth) {
  constexpr int64_t kPanelDepth = 128;
  const simd::Microkernels& micro = simd::BestMicrokernels();
  const int64_t panel_floats = kPanelDepth * micro.lanes;
  const int64_t floats = 2 * panel_floats + RoundUp(count, micro.lanes);
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(float* a_panel, scratch.Get<float>(floats));
  std::fill_n(a_panel, floats, 0.0F);
  float* b_panel = a_panel + panel_floats;
  float* sums = b_panel + panel_floats;

  for (int64_t first = 0; first < count; first += micro.lanes) {
    const int64_t lanes = std::min(micro.lanes, count - first);
    for (int64_t start = 0; start < depth; start += kPanelDepth) {
      const int64_t rows = std::min(kPanelDepth, depth - start);
      const auto pack = [&](const simd::Matrix& factor, float* panel) {
        const bool is_last = start + rows == depth;
        const simd::Matrix next =
            is_last ? factor.From(0, first + lanes) : factor.From(start + rows, first);
        simd::Prefetcher ahead =
            next.PrefetcherFor(rows, lanes, rows * lanes / simd::kElementsPerTick);
        simd::WidenMatrix(factor.From(start, first), rows, lanes, panel, micro.lanes, ahead);
      };
      pack(a.Transposed(), a_panel);
      pack(b, b_panel);
      micro.multiply_lanes(a_panel, 1, b_panel, 1, rows, sums + first);
    }
  }
  return sums;
}

}  // namespace halfpipe::cpu
