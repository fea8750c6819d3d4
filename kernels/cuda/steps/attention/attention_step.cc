// Attention that the flash kernel cannot take runs as it is defined, on chunks of queries and keys
// whose scores fit L2: a product, a softmax and another product. The chunks of a query's keys are
// merged as in an online softmax.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/attention/flash_attention.h"
#include "kernels/cuda/steps/attention/softmax_tapes.h"
#include "kernels/cuda/steps/matmul/product_step.h"

namespace halfpipe::cuda {
namespace {

Shape WithColumns(Shape shape, int64_t columns) {
  shape.back() = columns;
  return shape;
}

// The f32 product over `shape`, which is [queries..., N]. `right` may differ from query to query.
absl::StatusOr<ScratchArray> ProductOfQueries(const LaunchContext& launch, Shape shape,
                                              int64_t depth, Matrices left, Matrices right) {
  HP_ASSIGN_OR_RETURN(ScratchArray sums, ScratchArray::Make(launch, DType::kF32, shape));
  // The last axis of queries can be M only if they share the right operand.
  if (right.view.strides[shape.size() - 2] != 0) {
    shape.insert(shape.end() - 1, 1);
    for (Shape* strides : {&left.view.strides, &right.view.strides}) {
      strides->insert(strides->end() - 1, 0);
    }
  }
  const Matrices target{DenseView(sums.view.origin, DType::kF32, shape)};
  const auto multiply = [&](const Multiplier& multiplier) {
    const Shape limit = multiplier.ChunkLimit(kMaxElements);
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      const View part = target.view.From(chunk.start);
      if (chunk.shape == shape || multiplier.CanWrite(target)) {
        return multiplier.Multiply(chunk, {part});
      }
      HP_ASSIGN_OR_RETURN(const ScratchArray dense, SumsOf(launch, multiplier, chunk));
      const int rank = static_cast<int>(shape.size());
      return LaunchTape(launch, MakeCopyKernel(DType::kF32, DType::kF32, rank), chunk.shape,
                        std::array{dense.view, part});
    });
  };
  HP_RETURN_IF_ERROR(TryThenConservatively([&](bool conservative) {
    return multiply(Multiplier(launch, shape, depth, left, right, conservative));
  }));
  return sums;
}

// A place in a list of spans.
class SpanCursor {
 public:
  explicit SpanCursor(std::span<const AttentionStep::Span> spans) : span_(spans.data()) {}

  const AttentionStep::Span& span() const { return *span_; }
  int64_t left_in_span() const { return span_->length - done_; }
  // The span from here on, with `column_stride` along the last axis.
  View ViewIn(std::span<const View> views, int64_t column_stride) const {
    View view = views[span_->access];
    view.origin += done_ * span_->position_stride * view.element_bytes;
    view.strides.back() = column_stride;
    return view;
  }
  // By at most left_in_span().
  void Advance(int64_t positions) {
    done_ += positions;
    if (done_ < span_->length) return;
    ++span_;
    done_ = 0;
  }

 private:
  const AttentionStep::Span* span_;
  int64_t done_ = 0;
};

// See softmax_tapes.h.
struct KeySummary {
  static absl::StatusOr<KeySummary> WithoutValues(const LaunchContext& launch, const Shape& shape) {
    KeySummary summary;
    for (ScratchArray* array : {&summary.highest, &summary.weight}) {
      HP_ASSIGN_OR_RETURN(*array, ScratchArray::Make(launch, DType::kF32, WithColumns(shape, 1)));
      array->view.strides.back() = 0;
    }
    return summary;
  }

  ScratchArray highest;
  ScratchArray weight;
  ScratchArray values;
};

class AttentionKernel final : public StepKernel {
 public:
  AttentionKernel(const StepContext& context, const AttentionStep& step)
      : context_(context),
        step_(step),
        tape_(context),
        softmax_(SoftmaxTapes::For(
            static_cast<int>(context.nest.shape.size()),
            step.mask ? std::optional(context.TypeOf(step.mask->access)) : std::nullopt,
            step.last_key.has_value())) {}

  // Those that merge are included, so that a cache that has grown waits for no compile.
  std::vector<const std::string*> sources() const override {
    return {&tape_.source(), &softmax_.weigh.source, &softmax_.merge_weights.source,
            &softmax_.merge_values.source, &softmax_.normalize.source};
  }

  Work work() const override {
    // A score is written twice and read three times, mostly in L2.
    constexpr double kElementsPerScore = 3;
    const LoopNest& nest = context_.nest;
    const double scores = static_cast<double>(nest.row_count()) * step_.MeanVisibleKeys(nest);
    const DType queries = context_.TypeOf(step_.query);
    const bool on_tensor_cores =
        IsHalf(queries) && queries == context_.TypeOf(step_.keys.front().access);
    Work work = tape_.work(std::max(step_.key_count, step_.depth));
    work.map_elements += kElementsPerScore * scores;
    (on_tensor_cores ? work.tensor_core_flops : work.other_flops) +=
        2 * scores * static_cast<double>(step_.depth);
    work.other_flops += 2 * scores * static_cast<double>(nest.shape.back());
    return work;
  }

  int64_t footprint_bytes() const override { return kBytes<AttentionKernel> + tape_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // Fewer queries would make poor products, and more would skip fewer causally hidden keys.
    constexpr int64_t kGoodQueries = 512;
    // A chunk has both dot products and weights, or three sums of values while they are merged.
    const int64_t elements = DivideUp(launch.gpu.tuning().chunk_elements, 2);
    const int64_t width = shape.back();
    const int64_t queries =
        std::min({ElementCount(shape) / width, kGoodQueries, std::lround(std::sqrt(elements))});
    const int64_t keys = std::min(step_.key_count, elements / queries);
    const Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()) - 1,
                                         elements / std::max(keys, width));
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      HP_ASSIGN_OR_RETURN(const ScratchArray results,
                          Attend(launch, chunk.shape, ViewsFrom(views, chunk.start), keys));
      return tape_.Launch(launch, chunk, views, results.view);
    });
  }

 private:
  // In the methods below, `shape` is a chunk of queries, and `views` start at its first.

  absl::StatusOr<ScratchArray> Attend(const LaunchContext& launch, const Shape& shape,
                                      std::span<const View> views, int64_t most_keys) const {
    SpanCursor keys(step_.keys);
    SpanCursor values(step_.values);
    KeySummary total;
    const int64_t end = KeysToRead(shape, views);
    for (int64_t first = 0, count = 0; first < end; first += count) {
      count = std::min({most_keys, end - first, keys.left_in_span(), values.left_in_span()});
      HP_ASSIGN_OR_RETURN(KeySummary part,
                          Summarize(launch, shape, views, keys, values, first, count));
      if (first > 0) {
        HP_ASSIGN_OR_RETURN(part, Merge(launch, shape, total, part));
      }
      total = std::move(part);
      keys.Advance(count);
      values.Advance(count);
    }
    HP_ASSIGN_OR_RETURN(ScratchArray results, ScratchArray::Make(launch, DType::kF32, shape));
    HP_RETURN_IF_ERROR(LaunchTape(launch, softmax_.normalize, shape,
                                  std::array{total.weight.view, total.values.view, results.view}));
    return results;
  }

  // Leaves out those that causality hides from all the queries, but keeps at least one.
  int64_t KeysToRead(const Shape& shape, std::span<const View> views) const {
    if (!step_.last_key) return step_.key_count;
    const View& last = views[*step_.last_key];
    const Extent extent = ExtentOf(shape, {.offset = last.origin, .strides = last.strides});
    return std::max<int64_t>(extent.highest + 1, 1);
  }

  absl::StatusOr<KeySummary> Summarize(const LaunchContext& launch, const Shape& shape,
                                       std::span<const View> views, const SpanCursor& keys,
                                       const SpanCursor& values, int64_t first,
                                       int64_t count) const {
    const Shape scores = WithColumns(shape, count);
    HP_ASSIGN_OR_RETURN(
        const ScratchArray dots,
        ProductOfQueries(launch, scores, step_.depth,
                         {views[step_.query], context_.TypeOf(step_.query), step_.query_stride},
                         {keys.ViewIn(views, keys.span().position_stride),
                          context_.TypeOf(keys.span().access), keys.span().feature_stride}));

    const View unused{.strides = Shape(shape.size(), 0)};
    View mask = unused;
    if (step_.mask) {
      mask = views[step_.mask->access];
      mask.origin += first * step_.mask->position_stride * mask.element_bytes;
      mask.strides.back() = step_.mask->position_stride;
    }
    const View position{.origin = first, .strides = WithColumns(unused.strides, 1)};
    const View last_key = step_.last_key ? views[*step_.last_key] : unused;
    // The weights stay f32: values that are stored in 16 bits may be f32 in the program.
    HP_ASSIGN_OR_RETURN(ScratchArray weights, ScratchArray::Make(launch, DType::kF32, scores));
    HP_ASSIGN_OR_RETURN(KeySummary summary, KeySummary::WithoutValues(launch, shape));
    HP_RETURN_IF_ERROR(LaunchTape(launch, softmax_.weigh, scores,
                                  std::array{dots.view, mask, position, last_key, weights.view,
                                             summary.highest.view, summary.weight.view},
                                  SoftmaxTapes::ConstantsToWeigh(step_.scale())));

    weights.view.strides.back() = 0;
    HP_ASSIGN_OR_RETURN(
        summary.values,
        ProductOfQueries(launch, shape, count, {weights.view, DType::kF32, 1},
                         {values.ViewIn(views, values.span().feature_stride),
                          context_.TypeOf(values.span().access), values.span().position_stride}));
    return summary;
  }

  absl::StatusOr<KeySummary> Merge(const LaunchContext& launch, const Shape& shape,
                                   const KeySummary& a, const KeySummary& b) const {
    HP_ASSIGN_OR_RETURN(KeySummary both, KeySummary::WithoutValues(launch, shape));
    HP_ASSIGN_OR_RETURN(both.values, ScratchArray::Make(launch, DType::kF32, shape));
    HP_RETURN_IF_ERROR(LaunchTape(launch, softmax_.merge_weights, WithColumns(shape, 1),
                                  std::array{a.highest.view, a.weight.view, b.highest.view,
                                             b.weight.view, both.highest.view, both.weight.view}));
    HP_RETURN_IF_ERROR(LaunchTape(launch, softmax_.merge_values, shape,
                                  std::array{a.highest.view, a.values.view, b.highest.view,
                                             b.values.view, both.values.view}));
    return both;
  }

  const StepContext context_;
  const AttentionStep& step_;
  const StepTape tape_;
  const SoftmaxTapes& softmax_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const AttentionStep& attention) {
  if (auto flash = MakeFlashAttention(context, attention)) return flash;
  return std::make_unique<AttentionKernel>(context, attention);
}

}  // namespace halfpipe::cuda
