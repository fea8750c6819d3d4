// Pooling, with the step's tape as its epilogue.
#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/kernel/pool/abi.h"
#include "kernels/cuda/steps/epilogue_kernel.h"

namespace halfpipe::cuda {
namespace {

class PoolKernel final : public StepKernel {
 public:
  PoolKernel(const StepContext& context, const PoolStep& pool)
      : context_(context), pool_(pool), kernel_(context, Body(), kBytes<kernel::PoolArguments>) {}

  std::vector<const std::string*> sources() const override { return kernel_.sources(); }

  Work work() const override {
    Work work = WorkOfTape(context_, pool_.window.taps());
    work.map_elements *= static_cast<double>(pool_.window.taps());
    work.other_flops += 2 * work.map_elements;
    return work;
  }

  int64_t footprint_bytes() const override { return kBytes<PoolKernel> + kernel_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // This bounds a launch's time, and lets the kernel count its results in 32 bits.
    constexpr int64_t kMostTaps = int64_t{1} << 30;
    int64_t results = kMostTaps / pool_.window.taps();
    if (kernel_.needs_scratch()) results = std::min(results, launch.gpu.tuning().chunk_elements);
    const Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()), results);
    return ForEachChunk(shape, limit, [&](const Box& chunk) {
      const View input = views[pool_.input.access].From(chunk.start);
      const kernel::PoolArguments own{input.origin, input.strides[0], input.strides[1],
                                      AxisOf(0, chunk), AxisOf(1, chunk)};
      const int64_t threads =
          ElementCount(chunk.shape) / chunk.shape[2] * DivideUp(chunk.shape[2], kernel::kPoolRows);
      return kernel_.Launch(launch, {DivideUp(threads, kernel::kBlockThreads)}, BytesOf(own), chunk,
                            views);
    });
  }

 private:
  KernelBody Body() const {
    return {"pool/pool.h", absl::StrCat("Pool<", TypeName(context_.TypeOf(pool_.input.access)),
                                        ", reductions::", InfoOf(pool_.op).id, ">")};
  }

  kernel::PoolAxis AxisOf(int axis, const Box& chunk) const {
    const SlidingWindow& window = pool_.window;
    const BufferAxis& input = pool_.input.axes[1 + axis];
    return {input.size, input.stride,
            chunk.start[2 + axis] * window.stride[axis] - window.padding[axis], window.size[axis],
            window.stride[axis]};
  }

  const StepContext context_;
  const PoolStep& pool_;
  const EpilogueKernel kernel_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const PoolStep& pool) {
  return std::make_unique<PoolKernel>(context, pool);
}

}  // namespace halfpipe::cuda
