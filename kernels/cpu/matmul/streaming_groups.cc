// Products of a few rows with interleaved weights, which are read from memory once, in place, and
// need no transposing.
#include <algorithm>
#include <cstdlib>
#include <optional>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/chained_strategy.h"
#include "kernels/simd/matmul/group_kernels.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kGroupColumns = Interleaving::kRows;

// `b` starts the first of `groups` groups, which are `group_bytes` apart.
//
// The groups are cut into as many ranges as the microkernel takes at once, and each call takes one
// from each. That makes long sequential memory streams. If the ranges overlap, some sums are just
// computed twice.
//
// With too many rows for one call, several pass over the same groups. The first reads them from
// memory and the others from L2, and each prefetches its share of the next groups.
absl::Status MultiplyGroups(const Product& chain, const std::byte* b, int64_t groups,
                            int64_t group_bytes, float* sums, int64_t pitch) {
  simd::GroupProduct product{.depth = chain.depth, .c_pitch = pitch};
  auto* a = reinterpret_cast<const float*>(chain.a.data);
  product.a_pitch = chain.a.row_stride;
  if (chain.a.dtype != DType::kF32 || chain.a.column_stride != 1 || chain.a.interleaved) {
    product.a_pitch = OddLinesOf(chain.depth);
    HP_ASSIGN_OR_RETURN(float* widened, PackingScratch(chain.rows * product.a_pitch));
    simd::Prefetcher none;
    simd::WidenMatrix(chain.a, chain.rows, chain.depth, widened, product.a_pitch, none);
    a = widened;
  }

  const simd::GroupKernels& all = simd::BestGroupKernels(chain.b.dtype);
  const int64_t passes = DivideUp(chain.rows, all.most_rows);
  const int64_t most_rows = DivideUp(chain.rows, passes);
  const int64_t full_passes = chain.rows - passes * (most_rows - 1);
  const simd::GroupKernels::ForRows& kernels = all.by_rows[most_rows - 1];
  const int64_t range = DivideUp(groups, kernels.groups);
  const int64_t lines = chain.depth * kGroupColumns * SizeOf(chain.b.dtype) / kCacheLineBytes;
  product.ahead_step = DivideUp(kCacheLineBytes, passes);
  for (int64_t call = 0; call < range; ++call) {
    for (int stream = 0; stream < kernels.groups; ++stream) {
      const int64_t group = std::min(stream * range + call, groups - 1);
      product.b[stream] = b + group * group_bytes;
      product.c_columns[stream] = group * kGroupColumns;
    }
    for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
      product.a = a + row * product.a_pitch;
      product.c = sums + row * pitch;
      product.ahead_bytes =
          passes == 1 ? kernels.ahead_bytes : group_bytes + pass * lines * product.ahead_step;
      (pass < full_passes ? kernels.kernel : kernels.shorter)(product);
      row += pass < full_passes ? most_rows : most_rows - 1;
    }
  }
  return absl::OkStatus();
}

class StreamingGroupsStrategy final : public ChainedStrategy {
 public:
  using ChainedStrategy::ChainedStrategy;

 private:
  const char* base_name() const override { return "streaming interleaved groups"; }

  bool CanRunChain(const Product& chain) const override {
    return simd::GroupedColumns::Of(chain.b, chain.depth) &&
           simd::BestGroupKernels(chain.b.dtype).most_rows > 0;
  }

  // Each pass widens the weights again. With many passes, widening them once into a panel wins.
  bool IsFastForChain(const Product& chain) const override {
    static const int kMostPasses = getenv("MP") ? atoi(getenv("MP")) : 4;
    return chain.rows <= kMostPasses * simd::BestGroupKernels(chain.b.dtype).most_rows;
  }

  absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                             ChainStart start) const override {
    const auto grouped = simd::GroupedColumns::Of(chain.b, chain.depth);
    // Panels store whole vectors, which from an unaligned start would spill into the next row.
    if (!grouped || start == ChainStart::kFromSums || grouped->first_whole() > 0) {
      return MultiplyByPanels(chain, sums, pitch, start);
    }
    const int64_t groups = std::min(chain.columns, grouped->end()) / kGroupColumns;
    if (groups > 0) {
      HP_RETURN_IF_ERROR(MultiplyGroups(chain, grouped->PlainAt(0).data, groups,
                                        chain.b.interleaved->layout.group_bytes(), sums, pitch));
    }
    const int64_t done = groups * kGroupColumns;
    if (done == chain.columns) return absl::OkStatus();
    return MultiplyByPanels(chain.ColumnsFrom(done), sums + done, pitch);
  }
};

}  // namespace

const Strategy& StreamingGroups(Orientation orientation) {
  return InstanceOf<StreamingGroupsStrategy>(orientation);
}

}  // namespace halfpipe::cpu
