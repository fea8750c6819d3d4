#include "kernels/cuda/steps/rank/selection.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

using kernel::kGroup;
using kernel::kMostSelectionThreads;
using kernel::kWarpThreads;

int PowerOfTwoAbove(int64_t count) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(count)));
}

int ShortRowThreads(int64_t columns) { return PowerOfTwoAbove(DivideUp(columns, kGroup)); }

// A row that one block reads in a few round trips to memory is not worth a second launch. Longer
// ones are cut into enough segments to occupy the GPU, as long as those do not become tiny.
int64_t SegmentCount(int64_t rows, int64_t columns, const Gpu& gpu) {
  const int64_t longest = 2 * gpu.tuning().segment_length;
  if (columns <= longest) return 1;
  const int64_t to_fill = gpu.properties().multiprocessors / rows;
  return std::max(DivideUp(columns, longest), std::min(to_fill, columns / (longest / 4)));
}

}  // namespace

kernel::RowArray RowArrayOf(const View& view) {
  kernel::RowArray array = {.origin = view.origin,
                            .last_stride = view.strides.back() * view.element_bytes};
  for (size_t axis = 0; axis + 1 < view.strides.size(); ++axis) {
    array.strides[axis] = view.strides[axis] * view.element_bytes;
  }
  return array;
}

std::optional<int> StoredScores(const LoopNest& nest) {
  const std::optional<int> access = OnlyLoad(nest);
  return access && nest.accesses[*access].layout.strides.back() == 1 ? access : std::nullopt;
}

Selector::Selector(int64_t k, DType scores, DType values)
    : k_(static_cast<int>(k)),
      key_bytes_(2 * static_cast<int>(SizeOf(LaneType(LaneOf(scores))))),
      source_(BlockSelectionSource(scores, values)),
      short_source_(ShortRowSelectionSource(scores, values)) {
  HP_DCHECK(LaneOf(scores) == LaneOf(values));
}

// That kernel takes a round for each rank, and a block's sorts cost about 16 rounds of a warp.
bool Selector::IsShort(int64_t columns) const {
  return columns <= int64_t{kWarpThreads} * kGroup &&
         k_ * ShortRowThreads(columns) <= 16 * kWarpThreads;
}

int64_t Selector::heap_bytes() const {
  return static_cast<int64_t>(source_.capacity() + short_source_.capacity()) +
         2 * kAllocationOverhead;
}

RunningSelection::RunningSelection(const LaunchContext& launch, const Selector& selector,
                                   const Shape& shape, const View& values, const View& positions)
    : launch_(launch), selector_(selector), row_length_(shape.back()) {
  HP_DCHECK(Selector::Takes(shape, selector.k()));
  arguments_.values = RowArrayOf(values);
  arguments_.positions = RowArrayOf(positions);
  arguments_.leading_axes = static_cast<int>(shape.size()) - 1;
  for (int axis = 0; axis < arguments_.leading_axes; ++axis) {
    arguments_.sizes[axis] = static_cast<unsigned>(shape[axis]);
  }
  arguments_.rows = static_cast<int>(ElementCount(shape) / row_length_);
  arguments_.k = selector.k();
}

absl::Status RunningSelection::Add(const View& scores, int64_t columns) {
  const int64_t seen = arguments_.first_position;
  const bool is_last = seen + columns == row_length_;
  arguments_.scores = RowArrayOf(scores);
  arguments_.columns = static_cast<int>(columns);
  arguments_.carried = static_cast<int>(std::min<int64_t>(seen, arguments_.k));
  arguments_.is_last = is_last ? 1 : 0;
  if (seen == 0 && is_last && selector_.IsShort(columns)) return SelectFromShortRows();
  if (seen == 0 && !is_last) {
    HP_ASSIGN_OR_RETURN(carry_, launch_.stream.Scratch(kBytes<kernel::Ranked<Word>> *
                                                       arguments_.rows * arguments_.k));
    arguments_.carry = carry_.address();
  }
  HP_RETURN_IF_ERROR(SelectByBlocks());
  arguments_.first_position += columns;
  return absl::OkStatus();
}

absl::Status RunningSelection::SelectFromShortRows() {
  arguments_.threads = ShortRowThreads(arguments_.columns);
  HP_ASSIGN_OR_RETURN(auto loaded, launch_.gpu.KernelFor(selector_.source(true)));
  const int64_t blocks = DivideUp(arguments_.rows, kernel::kBlockThreads / arguments_.threads);
  return launch_.stream.Launch(std::move(loaded), {blocks}, BytesOf(arguments_));
}

absl::Status RunningSelection::SelectByBlocks() {
  const int64_t rows = arguments_.rows;
  const int64_t segments = SegmentCount(rows, arguments_.columns, launch_.gpu);
  const int64_t length = RoundUp(DivideUp(arguments_.columns, segments), kGroup);
  arguments_.segments = static_cast<int>(segments);
  arguments_.segment_length = static_cast<int>(length);
  if (segments == 1) return LaunchStage(kernel::kWholeRows, rows, length);

  arguments_.pitch = arguments_.segments | 1;
  const int64_t keys = int64_t{arguments_.k} * arguments_.pitch;
  HP_ASSIGN_OR_RETURN(const DeviceMemory finalists,
                      launch_.stream.Scratch(rows * keys * selector_.key_bytes()));
  arguments_.finalists = finalists.address();
  HP_RETURN_IF_ERROR(LaunchStage(kernel::kSegments, rows * segments, length));
  return LaunchStage(kernel::kFinalists, rows, keys);
}

absl::Status RunningSelection::LaunchStage(kernel::SelectionStage stage, int64_t blocks,
                                           int64_t keys) {
  // With the counters, this stays within the 48 KiB that a block gets without asking.
  constexpr int kMostKeyBytes = 32 << 10;
  // Few blocks are bound by latency, so their threads load only once. Many are bound by the work
  // for each thread, which a longer share spreads over more keys.
  const bool are_few = blocks <= launch_.gpu.properties().multiprocessors;
  const int share = (stage == kernel::kFinalists ? 4 : 2 * kGroup) * (are_few ? 1 : 2);
  const int k = arguments_.k;
  // Among 2 k maxima or more, about 1.4 k keys or fewer reach the k-th.
  const int maxima = k == 1 ? 1 : std::clamp(2 * PowerOfTwoAbove(k), 16, kMostSelectionThreads);
  const int threads = std::clamp(PowerOfTwoAbove(DivideUp(keys, share)),
                                 std::max(maxima, kWarpThreads), kMostSelectionThreads);
  arguments_.stage = stage;
  arguments_.threads = threads;
  arguments_.maxima = maxima;
  // In sorted input, all of a thread's group passes with its maximum.
  arguments_.capacity = std::clamp(kGroup * maxima, threads, kMostKeyBytes / selector_.key_bytes());
  HP_ASSIGN_OR_RETURN(auto loaded, launch_.gpu.KernelFor(selector_.source(false)));
  const int shared_bytes =
      kernel::kSelectionCounterBytes + arguments_.capacity * selector_.key_bytes();
  return launch_.stream.Launch(std::move(loaded), {blocks, threads, shared_bytes},
                               BytesOf(arguments_));
}

}  // namespace halfpipe::cuda
