#include "kernels/cuda/queue_step.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/product.h"
#include "kernels/cuda/steps/running_top_k.h"

namespace halfpipe::cuda {
namespace {

// A step with a product or a top-k goes a chunk at a time, and each kernel finds the chunk in L2.
class ChunkedStep {
 public:
  ChunkedStep(const LaunchContext& launch, const Step& step, const LoweredStep& lowered,
              const Shape& shape, const std::vector<View>& views, const Product* product)
      : launch_(launch),
        step_(step),
        lowered_(lowered),
        shape_(shape),
        views_(views),
        product_(product) {}

  absl::Status RunEpilogue() const {
    const Shape limit = product_->ChunkLimit(launch_.gpu.tuning().chunk_elements);
    return ForEachChunk(shape_, limit, [&](const Box& chunk) { return RunTape(chunk, nullptr); });
  }

  absl::Status RunTopK() const {
    const Shape limit = TopKLimit();
    Shape whole_rows = limit;
    whole_rows.back() = shape_.back();
    return ForEachChunk(shape_, whole_rows, [&](const Box& rows) -> absl::Status {
      RunningTopK top(launch_, ElementCount(rows.shape) / shape_.back(), step_.top_k, lane());
      HP_RETURN_IF_ERROR(ForEachChunk(rows.shape, limit, [&](const Box& columns) {
        Box chunk = {rows.start, columns.shape};
        chunk.start.back() = columns.start.back();
        return RunTape(chunk, &top);
      }));
      return WriteTop(rows, top);
    });
  }

 private:
  Lane lane() const { return step_.tape.back().lane; }

  Shape TopKLimit() const {
    const int64_t elements =
        RunningTopK::ChunkElements(step_.top_k, launch_.gpu.tuning().chunk_elements);
    if (product_ != nullptr) return product_->ChunkLimit(elements);
    // A tape that also reduces needs whole rows.
    const int64_t columns =
        lowered_.kernel.row_rank > 0 ? shape_.back() : std::min(shape_.back(), elements);
    Shape limit = LimitLeadingAxes(shape_, static_cast<int>(shape_.size()) - 1, elements / columns);
    limit.back() = columns;
    return limit;
  }

  absl::StatusOr<View> DenseScratch(const Shape& shape, DType dtype, DeviceMemory& memory) const {
    HP_ASSIGN_OR_RETURN(memory, launch_.stream.Scratch(ElementCount(shape) * SizeOf(dtype)));
    return DenseView(memory.address(), dtype, shape);
  }

  absl::Status RunTape(const Box& chunk, RunningTopK* top) const {
    DeviceMemory accumulator_memory;
    DeviceMemory score_memory;
    View accumulators;
    View scores;
    if (product_ != nullptr) {
      HP_ASSIGN_OR_RETURN(accumulators, DenseScratch(chunk.shape, DType::kF32, accumulator_memory));
      HP_RETURN_IF_ERROR(product_->Multiply(chunk, {accumulators, DType::kF32}));
    }
    if (top != nullptr) {
      if (lowered_.ranks_product) return top->Add(accumulators.origin, chunk.shape.back());
      const DType dtype = lowered_.kernel.tape.back().dtype;
      HP_ASSIGN_OR_RETURN(scores, DenseScratch(chunk.shape, dtype, score_memory));
    }
    std::vector<View> views = ViewsFrom(views_, chunk.start);
    for (View view : {accumulators, scores}) {
      view.strides.resize(chunk.shape.size());
      views.push_back(std::move(view));
    }
    HP_RETURN_IF_ERROR(LaunchTape(launch_, lowered_.kernel, chunk.shape, views, step_.constants));
    return top == nullptr ? absl::OkStatus() : top->Add(scores.origin, chunk.shape.back());
  }

  absl::Status WriteTop(const Box& rows, const RunningTopK& top) const {
    Shape shape = rows.shape;
    shape.back() = step_.top_k;
    const int values = step_.tape.back().argument;
    const std::array views = {top.Values(shape), top.Positions(shape),
                              views_[values].From(rows.start), views_[values + 1].From(rows.start)};
    return LaunchTape(launch_, *lowered_.write_top, shape, views);
  }

  const LaunchContext& launch_;
  const Step& step_;
  const LoweredStep& lowered_;
  const Shape& shape_;
  const std::vector<View>& views_;
  const Product* product_;
};

absl::Status QueueProduct(const LaunchContext& launch, const Plan& plan, const Step& step,
                          const LoweredStep& lowered, const Shape& shape,
                          const std::vector<View>& views, bool conservative) {
  const auto matrices = [&](int access) {
    return Matrices{views[access], plan.buffers[step.accesses[access].buffer].dtype};
  };
  const Product product(launch, shape, matrices(step.product.left), matrices(step.product.right),
                        conservative);
  if (lowered.plain_store >= 0 && product.CanWrite(matrices(lowered.plain_store))) {
    const Matrices target = matrices(lowered.plain_store);
    return ForEachChunk(shape, product.ChunkLimit(kMaxElements), [&](const Box& chunk) {
      return product.Multiply(chunk, {target.view.From(chunk.start), target.dtype});
    });
  }
  const ChunkedStep chunked(launch, step, lowered, shape, views, &product);
  return step.top_k > 0 ? chunked.RunTopK() : chunked.RunEpilogue();
}

}  // namespace

absl::Status QueueStep(const LaunchContext& launch, const Plan& plan, const Step& step,
                       const LoweredStep& lowered, const Shape& shape,
                       const std::vector<View>& views) {
  if (step.kind == Step::Kind::kProduct) {
    absl::Status status = QueueProduct(launch, plan, step, lowered, shape, views, false);
    // No step reads what it writes, so it can start again.
    if (!absl::IsUnimplemented(status)) return status;
    status = QueueProduct(launch, plan, step, lowered, shape, views, true);
    // To a gRPC client, UNIMPLEMENTED would say that the method does not exist.
    return absl::IsUnimplemented(status) ? absl::InternalError(status.message()) : status;
  }
  if (step.top_k > 0) return ChunkedStep(launch, step, lowered, shape, views, nullptr).RunTopK();
  return LaunchTape(launch, lowered.kernel, shape, views, step.constants);
}

}  // namespace halfpipe::cuda
