// Scores are computed a chunk of columns at a time, and ranked while they are still in L2: by
// selection, or for a large k by a merge sort.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/product_step.h"
#include "kernels/cuda/steps/rank/running_top_k.h"
#include "kernels/cuda/steps/rank/selection.h"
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

// The access that holds the scores, if the tape only loads them and they are contiguous along rows.
std::optional<int> StoredScores(const LoopNest& nest) {
  const Instruction& load = nest.tape.front();
  const bool is_plain = nest.tape.size() == 2 && load.kind == Instruction::Kind::kLoad &&
                        nest.accesses[load.argument].layout.strides.back() == 1;
  return is_plain ? std::optional(load.argument) : std::nullopt;
}

class TopKKernel final : public StepKernel {
 public:
  TopKKernel(const StepContext& context, const TopKStep& top_k)
      : context_(context), top_k_(top_k), lane_(context.nest.tape.back().lane) {
    if (top_k.source) {
      product_.emplace(context, *top_k.source);
    } else {
      tape_.emplace(context);
    }
    const DType values = context.TypeOf(top_k.values);
    if (context.fast_paths.Has(FastPath::kSelection) &&
        Selector::Takes(context.nest.shape, top_k.k)) {
      stored_ = StoredScores(context.nest);
      selector_.emplace(top_k.k, stored_ ? context.TypeOf(*stored_) : LaneType(lane_), values);
    } else {
      writer_ = MakeResultWriter(lane_, values, static_cast<int>(context.nest.shape.size()));
    }
  }

  std::vector<const std::string*> sources() const override {
    std::vector<const std::string*> all;
    if (product_) all = product_->sources();
    if (tape_ && !stored_) all.push_back(&tape_->source());
    if (selector_) {
      all.push_back(&selector_->source(selector_->IsShort(context_.nest.row_length())));
    } else {
      all.insert(all.end(), {&writer_.source, &SelectRunsSource(), &MergeRunsSource()});
    }
    return all;
  }

  Work work() const override { return product_ ? product_->work() : tape_->work(); }

  int64_t footprint_bytes() const override {
    return kBytes<TopKKernel> + (product_ ? product_->heap_bytes() : tape_->heap_bytes()) +
           (selector_ ? selector_->heap_bytes() : writer_.heap_bytes());
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // Scores that are read in place take no scratch, so a launch can have more rows of them.
    constexpr int64_t kChunksInPlace = 16;
    const int64_t budget = launch.gpu.tuning().chunk_elements;
    const int64_t elements = selector_ ? budget : RunningTopK::ChunkElements(top_k_.k, budget);
    if (product_) return Rank(launch, shape, ProductChunkLimit(shape, elements), views);
    const int64_t columns = std::min(shape.back(), elements);
    Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()) - 1,
                                   (stored_ ? kChunksInPlace : 1) * elements / columns);
    limit.back() = columns;
    return Rank(launch, shape, limit, views);
  }

  std::unique_ptr<SumsReceiver> MakeReceiver(const LaunchContext& launch, const Shape& shape,
                                             std::span<const View> views) const override {
    return std::make_unique<Ranking>(*this, launch, shape, views);
  }

 private:
  // Ranks one box. Each group of its rows comes as chunks of columns, in order.
  class Ranking final : public SumsReceiver {
   public:
    Ranking(const TopKKernel& kernel, const LaunchContext& launch, const Shape& shape,
            std::span<const View> views)
        : kernel_(kernel), launch_(launch), row_length_(shape.back()), views_(views) {}

    absl::Status Receive(const Box& chunk, const View& sums) override {
      const bool are_scores = kernel_.context_.nest.tape.size() == 2;
      if (are_scores && kernel_.selector_ && sums.strides.back() == 1) return Add(chunk, sums);
      HP_ASSIGN_OR_RETURN(const ScratchArray scores,
                          ScratchArray::Make(launch_, LaneType(kernel_.lane_), chunk.shape));
      HP_RETURN_IF_ERROR(
          kernel_.product_->tape().Launch(launch_, chunk, views_, sums, scores.view));
      return Add(chunk, scores.view);
    }

    absl::Status Add(const Box& chunk, const View& scores) {
      const TopKStep& top_k = kernel_.top_k_;
      Box rows = chunk;
      rows.start.back() = 0;
      rows.shape.back() = row_length_;
      const View values = views_[top_k.values].From(rows.start);
      const View positions = views_[top_k.positions].From(rows.start);
      const bool is_first = chunk.start.back() == 0;
      if (kernel_.selector_) {
        if (is_first)
          selection_.emplace(launch_, *kernel_.selector_, rows.shape, values, positions);
        return selection_->Add(scores, chunk.shape.back());
      }
      if (is_first) {
        sort_.emplace(launch_, ElementCount(rows.shape) / row_length_, top_k.k, kernel_.lane_);
      }
      HP_RETURN_IF_ERROR(sort_->Add(scores, chunk.shape.back()));
      if (chunk.start.back() + chunk.shape.back() < row_length_) return absl::OkStatus();
      Shape ranks = rows.shape;
      ranks.back() = top_k.k;
      return LaunchTape(
          launch_, kernel_.writer_, ranks,
          std::array{sort_->Values(ranks), sort_->Positions(ranks), values, positions});
    }

   private:
    const TopKKernel& kernel_;
    const LaunchContext& launch_;
    const int64_t row_length_;
    const std::span<const View> views_;
    // One of these two has the best so far.
    std::optional<RunningSelection> selection_;
    std::optional<RunningTopK> sort_;
  };

  // Goes through the box in chunks of at most `limit`.
  absl::Status Rank(const LaunchContext& launch, const Shape& shape, const Shape& limit,
                    std::span<const View> views) const {
    Shape whole_rows = limit;
    whole_rows.back() = shape.back();
    return ForEachChunk(shape, whole_rows, [&](const Box& rows) {
      Ranking ranking(*this, launch, shape, views);
      return ForEachChunk(rows.shape, limit, [&](const Box& columns) -> absl::Status {
        Box chunk = {rows.start, columns.shape};
        chunk.start.back() = columns.start.back();
        HP_ASSIGN_OR_RETURN(const ScratchArray scores, Scores(launch, chunk, views));
        return ranking.Add(chunk, scores.view);
      });
    });
  }

  // One chunk's scores: dense lanes in scratch, unless they are read in place.
  absl::StatusOr<ScratchArray> Scores(const LaunchContext& launch, const Box& chunk,
                                      std::span<const View> views) const {
    if (stored_) return ScratchArray{.view = views[*stored_].From(chunk.start)};
    HP_ASSIGN_OR_RETURN(ScratchArray scores,
                        ScratchArray::Make(launch, LaneType(lane_), chunk.shape));
    HP_RETURN_IF_ERROR(product_ ? product_->Enqueue(launch, chunk.shape,
                                                    ViewsFrom(views, chunk.start), scores.view)
                                : tape_->Launch(launch, chunk, views, {}, scores.view));
    return scores;
  }

  const StepContext context_;
  const TopKStep& top_k_;
  const Lane lane_;
  // One of these two computes the scores.
  std::optional<StepProduct> product_;
  std::optional<StepTape> tape_;
  std::optional<Selector> selector_;
  std::optional<int> stored_;  // as StoredScores(), for the selector
  TapeKernel writer_;          // for the merge sort
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const TopKStep& top_k) {
  return std::make_unique<TopKKernel>(context, top_k);
}

}  // namespace halfpipe::cuda
