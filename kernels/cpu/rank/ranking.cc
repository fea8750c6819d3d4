#include "kernels/cpu/rank/ranking.h"

#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/rank/across_lanes.h"

namespace halfpipe::cpu {

Ranks::Ranks(const StepContext& context, const TopKStep& top_k)
    : rows_(context.nest.row_count()),
      length_(context.nest.row_length()),
      k_(top_k.k),
      are_integers_(context.nest.tape.back().lane == Lane::kInteger),
      values_(context.plan.buffers, context.nest, Frame(context.nest), top_k.values),
      positions_(context.plan.buffers, context.nest, Frame(context.nest), top_k.positions) {
  // Both results are dense.
  HP_DCHECK(rows_ == 1 || (values_.rows.Steps(k_) && positions_.rows.Steps(k_)));
  HP_DCHECK(k_ == 1 || (values_.columns.Steps(1) && positions_.columns.Steps(1)));
}

absl::Status Ranks::Store(const Share& share, const Rect& area,
                          absl::FunctionRef<void(void* scores, int64_t* columns)> fill) const {
  const auto start_in = [&](const Walk& walk) {
    return walk.StripAt(share.memory->RegionOf(walk.index), area).data;
  };
  auto* columns = reinterpret_cast<int64_t*>(start_in(positions_));
  if (values_.dtype == LaneType(LaneOf(values_.dtype))) {
    fill(start_in(values_), columns);
    return absl::OkStatus();
  }
  const int64_t count = area.rows * area.columns;
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(int64_t* lanes, scratch.Get<int64_t>(count));
  fill(lanes, columns);
  simd::FindStoreKernel(values_.dtype)(start_in(values_), lanes, nullptr, nullptr, count);
  return absl::OkStatus();
}

std::unique_ptr<Ranking> MakeRanking(const Ranks& ranks) {
  // The running ranking has a fixed cost for each row, of about this many comparisons across lanes.
  // A vector holds half as many integers as floats.
  const int64_t most_comparisons = ranks.are_integers() ? 768 : 1536;
  // The running ranking sorts a row's candidates in one tile, during which the call cannot be
  // cancelled. At this k that takes 2 ms, or over 10 for integers that are far apart.
  constexpr int64_t kMostRunning = 1 << 17;
  // The running ranking reads most of a longer row only once, where this one reads it twice.
  if (ranks.k() == 1 && !ranks.are_integers() && ranks.length() >= 64 && ranks.length() <= 8192) {
    return MakeBestRanking(ranks);
  }
  if (ranks.length() <= simd::kLongestShortRow && ranks.length() * ranks.k() <= most_comparisons) {
    return MakeShortRowRanking(ranks);
  }
  return ranks.k() <= kMostRunning ? MakeRunningRanking(ranks) : MakeSortingRanking(ranks);
}

}  // namespace halfpipe::cpu
