// Scores are computed a chunk of columns at a time, and ranked while they are still in L2: by
// selection, or for a large k by a merge sort.
#include <algorithm>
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
      sorter_.emplace(top_k.k, static_cast<int>(context.nest.shape.size()), values);
    }
  }

  std::vector<const std::string*> sources() const override {
    std::vector<const std::string*> all;
    if (product_) all = product_->sources();
    if (tape_ && !stored_) all.push_back(&tape_->source());
    if (selector_) {
      all.push_back(&selector_->source(selector_->IsShort(context_.nest.row_length())));
    } else {
      all.push_back(&sorter_->finish.source());
    }
    return all;
  }

  Work work() const override { return product_ ? product_->work() : tape_->work(); }

  int64_t footprint_bytes() const override {
    return kBytes<TopKKernel> + (product_ ? product_->heap_bytes() : tape_->heap_bytes()) +
           (selector_ ? selector_->heap_bytes() : sorter_->heap_bytes());
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // Scores that are read in place take no scratch, so a launch can have more rows of them.
    constexpr int64_t kChunksInPlace = 16;
    // A score that is sorted takes about eight times its own memory, in copies and keys.
    const int64_t budget = launch.gpu.tuning().chunk_elements;
    const int64_t elements = selector_ ? budget : DivideUp(budget, 8);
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
      if (is_first) sort_.emplace(launch_, *kernel_.sorter_, rows.shape, values, positions);
      return sort_->Add(scores, chunk.shape.back());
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
  // One of these two ranks them.
  std::optional<Selector> selector_;
  std::optional<TopKSorter> sorter_;
  std::optional<int> stored_;  // as StoredScores(), for the selector
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const TopKStep& top_k) {
  return std::make_unique<TopKKernel>(context, top_k);
}

}  // namespace halfpipe::cuda
