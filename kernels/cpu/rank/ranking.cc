#include "kernels/cpu/rank/ranking.h"

#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::cpu {

Ranking::Ranking(const StepContext& context, const TopKStep& top_k)
    : rows_(context.nest.row_count()),
      k_(top_k.k),
      length_(context.nest.row_length()),
      integers_(context.nest.tape.back().lane == Lane::kInteger),
      values_(context.plan, context.nest, Frame(context.nest), top_k.values),
      indices_(context.plan, context.nest, Frame(context.nest), top_k.positions) {}

double Ranking::seconds() const {
  constexpr double kSecondsPerRank = 50e-9;
  return kSecondsPerRank * static_cast<double>(rows_ * k());
}

absl::Status Ranking::Store(const Share& share, const Rect& ranks,
                            absl::FunctionRef<const Ranked*(int64_t row)> sorted) const {
  thread_local Scratch scratch;
  const int64_t count = ranks.rows * ranks.columns;
  HP_ASSIGN_OR_RETURN(int64_t* indices, scratch.Get<int64_t>(3 * count));
  int64_t* lanes = indices + count;
  int64_t* values = lanes + count;
  for (int64_t row = 0, next = 0; row < ranks.rows; ++row) {
    const Ranked* entry = sorted(ranks.row + row) + ranks.column;
    for (int64_t rank = 0; rank < ranks.columns; ++rank, ++entry, ++next) {
      indices[next] = entry->place / 2;
      if (integers_) {
        lanes[next] = entry->key;
      } else {
        reinterpret_cast<float*>(lanes)[next] = entry->real();
      }
    }
  }
  simd::FindStoreKernel(values_.dtype)(values, lanes, nullptr, nullptr, count);
  const auto write = [&](const Walk& walk, int64_t* elements) {
    Scatter(walk, {reinterpret_cast<std::byte*>(elements), ranks.columns * SizeOf(walk.dtype)},
            ranks, share.memory->RegionOf(walk.index));
  };
  write(values_, values);
  write(indices_, indices);
  return absl::OkStatus();
}

std::unique_ptr<Ranking> MakeRanking(const StepContext& context, const TopKStep& top_k) {
  // The running ranking sorts up to 2k entries in one tile. At this k that takes about 10 ms,
  // during which the call cannot be cancelled.
  constexpr int64_t kMostRunning = 1 << 16;
  return top_k.k <= kMostRunning ? MakeRunningRanking(context, top_k)
                                 : MakeSortingRanking(context, top_k);
}

}  // namespace halfpipe::cpu
