#include "kernels/cuda/steps/rank/running_top_k.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

using kernel::Candidate;

// Selection takes one round for each rank, so for a larger k each thread sorts only its own group,
// and merges do the rest.
constexpr int64_t kLargestSelectedK = 32;
constexpr int64_t kCandidateBytes = sizeof(Candidate);

}  // namespace

// With a large k, every score becomes a candidate of 16 bytes, in both the input and the output of
// a merge.
int64_t RunningTopK::ChunkElements(int64_t k, int64_t budget) {
  return k <= kLargestSelectedK ? budget : DivideUp(budget, 8);
}

kernel::RunList RunningTopK::Runs::Every(int64_t first, int64_t step) const {
  return {.address = memory.address() + first * length * kCandidateBytes,
          .row_stride = count * length,
          .run_stride = step * length,
          .runs = DivideUp(count - first, step),
          .length = length};
}

absl::StatusOr<RunningTopK::Runs> RunningTopK::Allocate(int64_t count, int64_t length) const {
  HP_ASSIGN_OR_RETURN(DeviceMemory memory,
                      launch_.stream.Scratch(rows_ * count * length * kCandidateBytes));
  return Runs{std::move(memory), count, length};
}

absl::StatusOr<RunningTopK::Runs> RunningTopK::Select(Word scores, int64_t columns) const {
  const uint64_t groups = DivideUp(columns, kernel::kGroup);
  const int64_t team_size = std::min<int64_t>(static_cast<int64_t>(std::bit_ceil(groups)),
                                              k_ <= kLargestSelectedK ? kernel::kWarpThreads : 1);
  const int64_t span = team_size * kernel::kGroup;
  HP_ASSIGN_OR_RETURN(Runs runs, Allocate(DivideUp(columns, span), std::min({k_, span, columns})));
  kernel::SelectArguments arguments = {.scores = scores,
                                       .integers = integers_,
                                       .rows = rows_,
                                       .columns = columns,
                                       .first_position = columns_seen_,
                                       .team_size = team_size,
                                       .runs = runs.count,
                                       .kept = runs.length,
                                       .target = runs.memory.address()};
  HP_ASSIGN_OR_RETURN(auto select, launch_.gpu.KernelFor(SelectRunsSource()));
  const int64_t blocks = DivideUp(rows_ * runs.count * team_size, kernel::kBlockThreads);
  HP_RETURN_IF_ERROR(launch_.stream.Launch(std::move(select), {blocks}, BytesOf(arguments)));
  return runs;
}

absl::StatusOr<RunningTopK::Runs> RunningTopK::Merge(const kernel::RunList& first,
                                                     const kernel::RunList& second) const {
  const int64_t both = first.length + second.length;
  HP_ASSIGN_OR_RETURN(Runs runs, Allocate(first.runs, std::min(k_, both)));
  kernel::MergeArguments arguments = {.first = first,
                                      .second = second,
                                      .integers = integers_,
                                      .rows = rows_,
                                      .kept = runs.length,
                                      .target = runs.memory.address()};
  HP_ASSIGN_OR_RETURN(auto merge, launch_.gpu.KernelFor(MergeRunsSource()));
  HP_RETURN_IF_ERROR(launch_.stream.Launch(
      std::move(merge), {BlocksToCover(rows_ * runs.count * both)}, BytesOf(arguments)));
  return runs;
}

absl::Status RunningTopK::Add(const View& scores, int64_t columns) {
  HP_ASSIGN_OR_RETURN(Runs runs, Select(scores.origin, columns));
  while (runs.count > 1) {
    HP_ASSIGN_OR_RETURN(runs, Merge(runs.Every(0, 2), runs.Every(1, 2)));
  }
  if (columns_seen_ > 0) {
    HP_ASSIGN_OR_RETURN(runs, Merge(best_.Every(0, 1), runs.Every(0, 1)));
  }
  best_ = std::move(runs);
  columns_seen_ += columns;
  return absl::OkStatus();
}

View RunningTopK::Member(size_t offset, DType dtype, const Shape& shape) const {
  View view = DenseView(best_.memory.address() + static_cast<Word>(offset), dtype, shape);
  for (int64_t& stride : view.strides) stride *= kCandidateBytes / SizeOf(dtype);
  return view;
}

// A float's bits are the low half of its key, which comes first in memory.
View RunningTopK::Values(const Shape& shape) const {
  return Member(offsetof(Candidate, key), integers_ != 0 ? DType::kI64 : DType::kF32, shape);
}

View RunningTopK::Positions(const Shape& shape) const {
  return Member(offsetof(Candidate, position), DType::kI64, shape);
}

}  // namespace halfpipe::cuda
