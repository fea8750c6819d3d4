// A scatter stores its table, as a map does, and then runs the stages of kernel/scatter.h on it.
#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel/scatter_abi.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {
namespace {

LoopNest MapOfTable(LoopNest nest) {
  nest.row_rank = 0;
  return nest;
}

class ScatterKernel final : public StepKernel {
 public:
  ScatterKernel(const StepContext& context, const ScatterStep& scatter)
      : step_(scatter),
        map_(MapOfTable(context.nest)),
        copy_(MakeKernel({context.buffers, map_, context.fast_paths}, MapStep())),
        sums_floats_(scatter.adds && IsFloat(context.TypeOf(scatter.table))),
        update_bytes_(SizeOf(context.TypeOf(scatter.updates))),
        source_(ScatterSource(context.TypeOf(scatter.ids), context.TypeOf(scatter.updates),
                              context.TypeOf(scatter.table), scatter.adds)) {}

  std::vector<const std::string*> sources() const override {
    std::vector<const std::string*> all = copy_->sources();
    all.push_back(&source_);
    return all;
  }

  Work work() const override {
    // An atomic takes about as long as this many elements of a map.
    constexpr double kElementsPerAtomic = 8;
    const double visits = static_cast<double>(step_.count) * static_cast<double>(step_.width) *
                          (sums_floats_ ? 2 : 1);
    Work work = copy_->work();
    work += {.map_elements = visits * (step_.adds ? kElementsPerAtomic : 1),
             .memory_bytes = visits * static_cast<double>(update_bytes_ + kBytes<Word>)};
    return work;
  }

  int64_t footprint_bytes() const override {
    return kBytes<ScatterKernel> + HeapBytes(map_) + copy_->footprint_bytes() +
           static_cast<int64_t>(source_.capacity()) + 2 * kAllocationOverhead;
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // Positions have 32 bits, and a launch cannot be cancelled.
    const int64_t elements = step_.count * step_.width;
    if (step_.count >= int64_t{1} << 32 || elements >= int64_t{1} << 36) {
      return absl::ResourceExhaustedError(absl::StrCat("a scatter of ", step_.count, " rows of ",
                                                       step_.width, " is too large for a GPU"));
    }
    HP_RETURN_IF_ERROR(copy_->Enqueue(launch, shape, views));

    const bool marks_rows = !step_.adds || sums_floats_;
    const int64_t sums = sums_floats_ ? std::min(step_.height, step_.count) * step_.width : 0;
    const int64_t mark_bytes = marks_rows ? step_.height * kBytes<kernel::RowMark> : 0;
    HP_ASSIGN_OR_RETURN(
        const DeviceMemory scratch,
        launch.stream.Scratch(mark_bytes + sums * (kBytes<Word> + kBytes<unsigned>)));
    if (marks_rows) HP_RETURN_IF_ERROR(launch.stream.Clear(scratch));
    kernel::ScatterArguments arguments = {
        .fault = launch.fault,
        .table = views[step_.table].origin,
        .height = step_.height,
        .width = step_.width,
        .ids = views[step_.ids].origin,
        .id_stride = step_.id_stride,
        .updates = views[step_.updates].origin,
        .update_stride = step_.update_stride,
        .column_stride = step_.column_stride,
        .marks = scratch.address(),
        .largest = scratch.address() + mark_bytes + sums * kBytes<Word>,
        .sums = scratch.address() + mark_bytes,
        .sums_by_update = step_.count < step_.height ? 1 : 0};
    HP_ASSIGN_OR_RETURN(const auto loaded, launch.gpu.KernelFor(source_));
    const auto run = [&](kernel::ScatterStage stage, int64_t items) {
      arguments.stage = stage;
      arguments.items = items;
      return launch.stream.Launch(loaded, {BlocksToCover(items)}, BytesOf(arguments));
    };
    if (marks_rows) HP_RETURN_IF_ERROR(run(kernel::kMarkRows, step_.count));
    HP_RETURN_IF_ERROR(run(kernel::kApply, elements));
    if (!sums_floats_) return absl::OkStatus();
    HP_RETURN_IF_ERROR(run(kernel::kAddFixedPoint, elements));
    return run(kernel::kFinishSums, sums);
  }

 private:
  const ScatterStep step_;
  const LoopNest map_;
  const std::unique_ptr<StepKernel> copy_;
  const bool sums_floats_;
  const int64_t update_bytes_;
  const std::string source_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ScatterStep& scatter) {
  return std::make_unique<ScatterKernel>(context, scatter);
}

}  // namespace halfpipe::cuda
