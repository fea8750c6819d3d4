// Pooling, with the step's tape as its epilogue.
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel/pool/pool_abi.h"
#include "kernels/cuda/steps/fused_kernel.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

class PoolKernel final : public StepKernel {
 public:
  PoolKernel(const StepContext& context, const PoolStep& pool) : context_(context), pool_(pool) {
    const KernelBody body{"pool/pool.h",
                          absl::StrCat("Pool<", TypeName(context.TypeOf(pool.input.access)),
                                       ", reductions::", InfoOf(pool.op).id, ">")};
    kernel_ = FusedKernel::Make(context, body, kBytes<kernel::PoolArguments>);
    if (kernel_) return;
    tape_.emplace(context);
    passing_on_ = {.shape = context.nest.shape,
                   .tape = {{.kind = Instruction::Kind::kReceive},
                            {.kind = Instruction::Kind::kYield, .operands = {0, -1, -1}}}};
    kernel_ = FusedKernel::Make({context.buffers, passing_on_, context.fast_paths}, body,
                                kBytes<kernel::PoolArguments>);
  }

  std::vector<const std::string*> sources() const override {
    if (tape_) return {&tape_->source(), &kernel_->source()};
    return {&kernel_->source()};
  }

  Work work() const override {
    Work work = WorkOfTape(context_, pool_.window.taps());
    work.map_elements *= static_cast<double>(pool_.window.taps());
    work.other_flops += 2 * work.map_elements;
    return work;
  }

  int64_t footprint_bytes() const override {
    return kBytes<PoolKernel> + kernel_->heap_bytes() + HeapBytes(passing_on_) +
           (tape_ ? tape_->heap_bytes() : 0);
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const int64_t results = tape_ ? launch.gpu.tuning().chunk_elements : int64_t{1} << 30;
    const Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()), results);
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      const View input = views[pool_.input.access].From(chunk.start);
      const kernel::PoolArguments own{input.origin, input.strides[0], input.strides[1],
                                      AxisOf(0, chunk), AxisOf(1, chunk)};
      const int64_t threads =
          ElementCount(chunk.shape) / chunk.shape[2] * DivideUp(chunk.shape[2], kernel::kPoolRows);
      const Grid grid{DivideUp(threads, kernel::kBlockThreads)};
      if (!tape_) return kernel_->Launch(launch, grid, BytesOf(own), chunk, views);
      HP_ASSIGN_OR_RETURN(const ScratchArray pooled,
                          ScratchArray::Make(launch, DType::kF32, chunk.shape));
      HP_RETURN_IF_ERROR(kernel_->Launch(launch, grid, BytesOf(own), chunk, {}, pooled.view));
      return tape_->Launch(launch, chunk, views, pooled.view);
    });
  }

 private:
  kernel::PoolAxis AxisOf(int axis, const Box& chunk) const {
    const SlidingWindow& window = pool_.window;
    const BufferAxis& input = pool_.input.axes[1 + axis];
    return {input.size, input.stride,
            chunk.start[2 + axis] * window.stride[axis] - window.padding[axis], window.size[axis],
            window.stride[axis]};
  }

  const StepContext context_;
  const PoolStep& pool_;
  std::optional<FusedKernel> kernel_;
  // A tape with too many arguments for an epilogue is a launch of its own. The pooling kernel then
  // runs one that only passes its results on.
  std::optional<StepTape> tape_;
  LoopNest passing_on_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const PoolStep& pool) {
  return std::make_unique<PoolKernel>(context, pool);
}

}  // namespace halfpipe::cuda
