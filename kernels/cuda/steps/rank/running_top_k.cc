#include "kernels/cuda/steps/rank/running_top_k.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// Copies scores from access 0 to access 2, and writes the iota of access 1 to access 3.
TapeKernel MakeCollector(Lane lane, int rank) {
  using enum Instruction::Kind;
  const auto store = [](Lane of, int value) {
    return Instruction{.kind = kStore,
                       .dtype = LaneType(of),
                       .lane = of,
                       .operands = {value, -1, -1},
                       .argument = value + 2};
  };
  return MakeTapeKernel({{.kind = kLoad, .dtype = LaneType(lane), .lane = lane, .argument = 0},
                         {.kind = kIota, .lane = Lane::kInteger, .argument = 1},
                         store(lane, 0),
                         store(Lane::kInteger, 1)},
                        rank, 0);
}

}  // namespace

TopKSorter::TopKSorter(int64_t kept, int rank, DType values)
    : k(kept),
      scores(LaneType(LaneOf(values))),
      collect(MakeCollector(LaneOf(values), rank)),
      prune(scores, scores),
      finish(scores, values) {}

RunningTopK::RunningTopK(const LaunchContext& launch, const TopKSorter& sorter, Shape shape,
                         View values, View positions)
    : launch_(launch),
      sorter_(sorter),
      shape_(std::move(shape)),
      values_(std::move(values)),
      positions_(std::move(positions)) {}

Shape RunningTopK::ShapeWith(int64_t columns) const {
  Shape shape = shape_;
  shape.back() = columns;
  return shape;
}

Shape RunningTopK::StartAt(int64_t column) const {
  Shape start(shape_.size(), 0);
  start.back() = column;
  return start;
}

absl::StatusOr<RunningTopK::Candidates> RunningTopK::Allocate() const {
  const Shape shape = ShapeWith(room_);
  HP_ASSIGN_OR_RETURN(ScratchArray scores, ScratchArray::Make(launch_, sorter_.scores, shape));
  HP_ASSIGN_OR_RETURN(ScratchArray positions, ScratchArray::Make(launch_, DType::kI64, shape));
  return Candidates{std::move(scores), std::move(positions)};
}

absl::Status RunningTopK::Collect(const View& scores, int64_t columns) {
  const View iota = {.origin = seen_, .strides = StartAt(1)};
  const std::array views = {scores, iota, candidates_.scores.view.From(StartAt(held_)),
                            candidates_.positions.view.From(StartAt(held_))};
  held_ += columns;
  seen_ += columns;
  return LaunchTape(launch_, sorter_.collect, ShapeWith(columns), views);
}

absl::Status RunningTopK::SortCandidates(const RowSorter& sorter, const View& values,
                                         const View& positions) const {
  return sorter.Sort(launch_, ShapeWith(held_), candidates_.scores.view,
                     {values, positions, candidates_.positions.view, sorter_.k, true});
}

absl::Status RunningTopK::Add(const View& scores, int64_t columns) {
  const int64_t k = sorter_.k;
  if (columns == shape_.back()) {
    return sorter_.finish.Sort(
        launch_, shape_, scores,
        {.values = values_, .positions = positions_, .kept = k, .descends = true});
  }
  if (seen_ == 0) {
    // With room for at least k more, the sorts take no more than twice the elements together.
    room_ = std::min(k + std::max(k, columns), shape_.back());
    HP_ASSIGN_OR_RETURN(candidates_, Allocate());
  }
  for (int64_t done = 0; done < columns;) {
    if (held_ == room_) {
      HP_ASSIGN_OR_RETURN(Candidates best, Allocate());
      HP_RETURN_IF_ERROR(SortCandidates(sorter_.prune, best.scores.view, best.positions.view));
      candidates_ = std::move(best);
      held_ = k;
    }
    const int64_t count = std::min(columns - done, room_ - held_);
    HP_RETURN_IF_ERROR(Collect(scores.From(StartAt(done)), count));
    done += count;
  }
  if (seen_ < shape_.back()) return absl::OkStatus();
  return SortCandidates(sorter_.finish, values_, positions_);
}

}  // namespace halfpipe::cuda
