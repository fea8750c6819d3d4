// Scores are computed a chunk of columns at a time, and merged into a running top-k while they are
// still in L2.
#include <algorithm>
#include <array>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/product_step.h"
#include "kernels/cuda/steps/rank/running_top_k.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

// Copies the best scores from access 0 to access 2, as `dtype`, and their positions from 1 to 3.
TapeKernel MakeResultWriter(Lane lane, DType dtype, int rank) {
  const auto load = [](Lane of, int access) {
    return Instruction{
        .kind = Instruction::Kind::kLoad, .dtype = LaneType(of), .lane = of, .argument = access};
  };
  const auto store = [](Lane of, DType as, int value) {
    return Instruction{.kind = Instruction::Kind::kStore,
                       .dtype = as,
                       .lane = of,
                       .operands = {value, -1, -1},
                       .argument = value + 2};
  };
  return MakeTapeKernel({load(lane, 0), load(Lane::kInteger, 1), store(lane, dtype, 0),
                         store(Lane::kInteger, DType::kI64, 1)},
                        rank, 0);
}

class TopKKernel final : public StepKernel {
 public:
  TopKKernel(const StepContext& context, const TopKStep& top_k)
      : context_(context),
        top_k_(top_k),
        lane_(context.nest.tape.back().lane),
        ranks_sums_(top_k.source && context.nest.tape.size() == 2),
        tape_(context),
        writer_(MakeResultWriter(lane_, context.TypeOf(top_k.values),
                                 static_cast<int>(context.nest.shape.size()))) {}

  std::vector<const std::string*> sources() const override {
    std::vector all = {&tape_.source(), &writer_.source, &SelectRunsSource(), &MergeRunsSource()};
    if (ranks_sums_) all.erase(all.begin());
    return all;
  }

  Work work() const override {
    return top_k_.source ? WorkOfProduct(context_, *top_k_.source, tape_) : tape_.work();
  }

  int64_t footprint_bytes() const override {
    return kBytes<TopKKernel> + tape_.heap_bytes() + writer_.heap_bytes();
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const int64_t elements =
        RunningTopK::ChunkElements(top_k_.k, launch.gpu.tuning().chunk_elements);
    if (top_k_.source) {
      return WithMultiplier(
          launch, context_, *top_k_.source, shape, views, [&](const Multiplier& multiplier) {
            return Rank(launch, shape, multiplier.ChunkLimit(elements), views, &multiplier);
          });
    }
    const int64_t columns = std::min(shape.back(), elements);
    Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()) - 1, elements / columns);
    limit.back() = columns;
    return Rank(launch, shape, limit, views, nullptr);
  }

 private:
  // Goes through the box in chunks of at most `limit`.
  absl::Status Rank(const LaunchContext& launch, const Shape& shape, const Shape& limit,
                    std::span<const View> views, const Multiplier* multiplier) const {
    Shape whole_rows = limit;
    whole_rows.back() = shape.back();
    return ForEachChunk(shape, whole_rows, [&](const Box& rows) -> absl::Status {
      RunningTopK top(launch, ElementCount(rows.shape) / shape.back(), top_k_.k, lane_);
      HP_RETURN_IF_ERROR(ForEachChunk(rows.shape, limit, [&](const Box& columns) {
        Box chunk = {rows.start, columns.shape};
        chunk.start.back() = columns.start.back();
        return AddScores(launch, chunk, views, multiplier, top);
      }));
      Shape ranks = rows.shape;
      ranks.back() = top_k_.k;
      const std::array copied = {top.Values(ranks), top.Positions(ranks),
                                 views[top_k_.values].From(rows.start),
                                 views[top_k_.positions].From(rows.start)};
      return LaunchTape(launch, writer_, ranks, copied);
    });
  }

  absl::Status AddScores(const LaunchContext& launch, const Box& chunk, std::span<const View> views,
                         const Multiplier* multiplier, RunningTopK& top) const {
    ScratchArray sums;
    if (multiplier != nullptr) {
      HP_ASSIGN_OR_RETURN(sums, SumsOf(launch, *multiplier, chunk));
    }
    if (ranks_sums_) return top.Add(sums.view.origin, chunk.shape.back());
    HP_ASSIGN_OR_RETURN(const ScratchArray scores,
                        ScratchArray::Make(launch, LaneType(lane_), chunk.shape));
    HP_RETURN_IF_ERROR(tape_.Launch(launch, chunk, views, sums.view, scores.view));
    return top.Add(scores.view.origin, chunk.shape.back());
  }

  const StepContext context_;
  const TopKStep& top_k_;
  const Lane lane_;
  // The tape only yields what it receives, so it need not run.
  const bool ranks_sums_;
  const StepTape tape_;
  const TapeKernel writer_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const TopKStep& top_k) {
  return std::make_unique<TopKKernel>(context, top_k);
}

}  // namespace halfpipe::cuda
