// Products of a few rows with interleaved weights, which are read from memory once, in place, and
// need no transposing.
#include <algorithm>
#include <optional>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/chained_strategy.h"
#include "kernels/simd/matmul/group_kernels.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kGroupColumns = Interleaving::kRows;

// `b` starts the first of `groups` groups, which are `group_bytes` apart.
//
// The groups are cut into as many ranges as the microkernel takes at once, and each call takes one
// from each. That makes long sequential memory streams. Where a range runs out, the last group is
// just computed again.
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
  for (int64_t row = 0; row < chain.rows; row += all.most_rows) {
    const auto [streams, kernel] =
        all.by_rows[std::min<int64_t>(chain.rows - row, all.most_rows) - 1];
    const int64_t range = DivideUp(groups, streams);
    product.a = a + row * product.a_pitch;
    product.c = sums + row * pitch;
    for (int64_t call = 0; call < range; ++call) {
      for (int stream = 0; stream < streams; ++stream) {
        const int64_t group = std::min(stream * range + call, groups - 1);
        product.b[stream] = b + group * group_bytes;
        product.c_columns[stream] = group * kGroupColumns;
      }
      kernel(product);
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

  // More rows would widen the weights again, so for them a panel wins.
  bool IsFastForChain(const Product& chain) const override {
    return chain.rows <= simd::BestGroupKernels(chain.b.dtype).most_rows;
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
