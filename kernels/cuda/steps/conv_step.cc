// Launches a convolution with its tape as the epilogue: on tensor cores if its operands suit them,
// and otherwise on plain multiply-adds.
#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/kernel/conv/abi.h"
#include "kernels/cuda/steps/epilogue_kernel.h"
#include "kernels/runtime/filter_lines.h"

namespace halfpipe::cuda {
namespace {

// The pixels of a result, with each row padded to whole groups.
int64_t PaddedPixels(const Shape& shape) {
  return shape[0] * shape[2] * RoundUp(shape[3], kernel::kGroup);
}

bool SuitsTensorCores(const StepContext& context, const ConvStep& conv) {
  // With fewer filters or less depth, most of a tile would be zeros.
  constexpr int64_t kLeastSide = 16;
  // That kernel has one accumulator for each sum, and counts in 32 bits.
  constexpr int64_t kMostDepth = 1 << 20;
  constexpr int64_t kMostLines = 1 << 29;
  const Shape& shape = context.nest.shape;
  const DType dtype = context.TypeOf(conv.input.access);
  return context.fast_paths.Has(FastPath::kTiledProduct) && IsHalf(dtype) &&
         dtype == context.TypeOf(conv.weights.access) && HasContiguousFilters(conv) &&
         std::min(shape[1] / conv.groups, conv.depth()) >= kLeastSide &&
         conv.depth() <= kMostDepth && std::max(shape[1], PaddedPixels(shape)) <= kMostLines &&
         shape[1] * DivideUp(PaddedPixels(shape), kernel::ConvTiling::kColumns) <= kMostLines;
}

class ConvKernel final : public StepKernel {
 public:
  ConvKernel(const StepContext& context, const ConvStep& conv)
      : context_(context),
        conv_(conv),
        is_tiled_(SuitsTensorCores(context, conv)),
        kernel_(context, Body(), sizeof(kernel::ConvArguments)) {}

  std::vector<const std::string*> sources() const override { return kernel_.sources(); }

  Work work() const override {
    const double multiply_adds =
        static_cast<double>(context_.nest.elements()) * static_cast<double>(conv_.depth());
    Work work = WorkOfTape(context_, conv_.depth());
    work.map_elements += multiply_adds / multiply_adds_per_element();
    (is_tiled_ ? work.tensor_core_flops : work.other_flops) += 4 * 2 * multiply_adds;
    return work;
  }

  int64_t footprint_bytes() const override { return kBytes<ConvKernel> + kernel_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    // A launch cannot be cancelled. It has at least one image, and one thread makes a whole sum.
    constexpr int64_t kLongestSum = 1 << 24;
    constexpr double kMostImageWork = 0x1p39;  // as in Work::map_elements
    const double per_image =
        static_cast<double>(context_.nest.row_length()) * static_cast<double>(conv_.depth());
    if (conv_.depth() > kLongestSum || per_image > kMostImageWork * multiply_adds_per_element()) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a convolution with ", context_.nest.row_length(), " sums of ",
                       conv_.depth(), " terms for each image is too large for a GPU"));
    }
    constexpr int64_t kSumsAtOnce = 8 << 20;
    const Shape limit = kernel_.needs_scratch()
                            ? LimitLeadingAxes(shape, 1, kSumsAtOnce / context_.nest.row_length())
                            : shape;
    return ForEachChunk(shape, limit, [&](const Box& chunk) {
      return kernel_.Launch(launch, GridFor(chunk.shape),
                            BytesOf(ArgumentsFor(ViewsFrom(views, chunk.start))), chunk, views);
    });
  }

 private:
  int64_t filters() const { return context_.nest.shape[1] / conv_.groups; }
  int filters_per_thread() const { return filters() < 3 ? 1 : 4; }
  // As many multiply-adds as take the time of one element of a memory-bound map. Both kernels
  // gather their windows by elements, and so are taken to reach a quarter of the peak.
  double multiply_adds_per_element() const { return is_tiled_ ? 512 : 32; }

  KernelBody Body() const {
    const absl::string_view image = TypeName(context_.TypeOf(conv_.input.access));
    if (is_tiled_) return {"conv/tiled.h", absl::StrCat("TiledConv<", image, ">")};
    return {"conv/direct.h", absl::StrCat("DirectConv<", image, ", ",
                                          TypeName(context_.TypeOf(conv_.weights.access)), ", ",
                                          filters_per_thread(), ">")};
  }

  Grid GridFor(const Shape& shape) const {
    using Tiling = kernel::ConvTiling;
    if (!is_tiled_) {
      return {BlocksToCover(conv_.groups * DivideUp(filters(), filters_per_thread()) *
                            (PaddedPixels(shape) / kernel::kGroup))};
    }
    return {conv_.groups * DivideUp(filters(), Tiling::kRows) *
                DivideUp(PaddedPixels(shape), Tiling::kColumns),
            Tiling::kThreads, Tiling::kStages * Tiling::kStageBytes};
  }

  kernel::ConvArguments ArgumentsFor(std::span<const View> views) const {
    const auto operand = [&](const SlidingStep::Planes& planes, int axis) {
      const View& view = views[planes.access];
      const auto& [channels, rows, columns] = planes.axes;
      return kernel::ConvArguments::Operand{
          view.origin, {view.strides[axis], channels.stride, rows.stride, columns.stride}};
    };
    const auto& [size, stride, padding, dilation] = conv_.window;
    return {.images = operand(conv_.input, 0),
            .weights = operand(conv_.weights, 1),
            .input = {conv_.input.axes[1].size, conv_.input.axes[2].size},
            .groups = conv_.groups,
            .channels = conv_.weights.axes[0].size,
            .filters = filters(),
            .size = {size[0], size[1]},
            .stride = {stride[0], stride[1]},
            .padding = {padding[0], padding[1]},
            .dilation = {dilation[0], dilation[1]}};
  }

  const StepContext context_;
  const ConvStep& conv_;
  const bool is_tiled_;
  const EpilogueKernel kernel_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ConvStep& conv) {
  return std::make_unique<ConvKernel>(context, conv);
}

}  // namespace halfpipe::cuda
