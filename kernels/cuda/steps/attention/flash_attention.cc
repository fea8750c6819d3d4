#include "kernels/cuda/steps/attention/flash_attention.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numbers>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/cuda/kernel/attention/abi.h"
#include "kernels/cuda/steps/attention/flash_tiling.h"
#include "kernels/cuda/steps/fused_kernel.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

namespace flash = kernel::flash;

constexpr int64_t kMostFlashFeatures = 256;
// The kernel counts in 32 bits. With more keys, its f32 sums would also stop growing.
constexpr int64_t kMostFlashKeys = int64_t{1} << 24;
constexpr int64_t kMostFlashQueries = int64_t{1} << 26;  // in one launch
constexpr int64_t kMostPositionStride = (int64_t{1} << 30) - 1;

// Whether the rows of `features` that `access` addresses can be copied in chunks of 16 bytes.
bool HasAlignedRows(const LoopNest& nest, int access, int64_t features, int64_t feature_stride) {
  const Layout& layout = nest.accesses[access].layout;
  for (size_t axis = 0; axis < nest.shape.size(); ++axis) {
    if (nest.shape[axis] > 1 && layout.strides[axis] % kernel::kGroup != 0) return false;
  }
  return feature_stride == 1 && layout.offset % kernel::kGroup == 0 &&
         features % kernel::kGroup == 0 && features <= kMostFlashFeatures;
}

bool CanReadSpans(const StepContext& context, std::span<const AttentionStep::Span> spans,
                  DType dtype, int64_t features) {
  const auto can_read = [&](const AttentionStep::Span& span) {
    const int64_t stride = span.length > 1 ? span.position_stride : 0;
    return context.TypeOf(span.access) == dtype && stride % kernel::kGroup == 0 &&
           std::abs(stride) <= kMostPositionStride &&
           HasAlignedRows(context.nest, span.access, features, span.feature_stride);
  };
  return spans.size() <= flash::kMostSpans && std::ranges::all_of(spans, can_read);
}

bool CanReadOperands(const StepContext& context, const AttentionStep& step) {
  const DType dtype = step.value_type;
  return IsHalf(dtype) && context.TypeOf(step.query) == dtype &&
         context.nest.shape.size() - 1 <= flash::kMostQueryAxes &&
         step.key_count <= kMostFlashKeys &&
         HasAlignedRows(context.nest, step.query, step.depth, step.query_stride) &&
         CanReadSpans(context, step.keys, dtype, step.depth) &&
         CanReadSpans(context, step.values, dtype, context.nest.shape.back()) &&
         (!step.mask || step.mask->position_stride == 1 || step.key_count == 1);
}

// The axes that run within a batch; see flash::Arguments.
struct RowAxes {
  static RowAxes Of(const LoopNest& nest, const AttentionStep& step) {
    const auto if_shared = [&](int axis) -> std::optional<int> {
      const auto is_shared = [&](const AttentionStep::Span& span) {
        return nest.accesses[span.access].layout.strides[axis] == 0;
      };
      if (axis < 0 || !std::ranges::all_of(step.keys, is_shared) ||
          !std::ranges::all_of(step.values, is_shared)) {
        return std::nullopt;
      }
      return axis;
    };
    const int axes = static_cast<int>(nest.shape.size()) - 1;
    return {if_shared(axes - 2), if_shared(axes - 1)};
  }

  int64_t Heads(const Shape& shape) const { return heads ? shape[*heads] : 1; }
  int64_t Rows(const Shape& shape) const {
    return Heads(shape) * (positions ? shape[*positions] : 1);
  }
  bool IsConstant(const Layout& layout) const {
    return (!heads || layout.strides[*heads] == 0) &&
           (!positions || layout.strides[*positions] == 0);
  }
  // Whether the layout's stride is 1 along the positions, and 0 elsewhere.
  bool CountsPositions(const Layout& layout) const {
    return positions && layout.strides[*positions] == 1 &&
           std::ranges::count(layout.strides, 0) == std::ssize(layout.strides) - 1;
  }

  std::optional<int> heads;
  std::optional<int> positions;
};

flash::Divisor DivisorOf(int64_t value) {
  const auto divisor = static_cast<uint64_t>(value);
  const unsigned shift = std::bit_width(divisor - 1);
  const uint64_t multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  return {static_cast<unsigned>(divisor), static_cast<unsigned>(multiplier), shift};
}

flash::Addresses AddressesOf(const View& view, const Box& chunk) {
  flash::Addresses addresses = {view.origin, {}};
  for (size_t axis = 0; axis + 1 < chunk.shape.size(); ++axis) {
    addresses.strides[axis] = view.strides[axis] * view.element_bytes;
    addresses.origin += chunk.start[axis] * addresses.strides[axis];
  }
  return addresses;
}

flash::Spans SpansOf(std::span<const AttentionStep::Span> spans, int64_t features,
                     std::span<const View> views, const Box& chunk) {
  flash::Spans all = {static_cast<int>(features), 0, {}};
  int64_t end = 0;
  for (const AttentionStep::Span& span : spans) {
    const View& view = views[span.access];
    const int64_t stride = span.length > 1 ? span.position_stride * view.element_bytes : 0;
    end += span.length;
    all.spans[all.count++] = {AddressesOf(view, chunk), static_cast<int>(stride),
                              static_cast<int>(end)};
  }
  return all;
}

class FlashKernel final : public StepKernel {
 public:
  FlashKernel(const StepContext& context, const AttentionStep& step, const RowAxes& axes,
              const FlashTiling& tiling, FusedKernel kernel)
      : context_(context), step_(step), axes_(axes), tiling_(tiling), kernel_(std::move(kernel)) {}

  std::vector<const std::string*> sources() const override { return {&kernel_.source()}; }

  Work work() const override {
    // This many multiply-adds, with their softmax, take as long as one element of a memory-bound
    // map.
    constexpr double kMultiplyAddsPerElement = 512;
    const LoopNest& nest = context_.nest;
    const double flops = static_cast<double>(nest.elements()) * step_.FlopsPerElement(nest);
    Work work = WorkOfTape(context_, std::max(step_.key_count, step_.depth));
    work.map_elements += flops / 2 / kMultiplyAddsPerElement;
    work.tensor_core_flops += flops;
    return work;
  }

  int64_t footprint_bytes() const override { return kBytes<FlashKernel> + kernel_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const int axes = static_cast<int>(shape.size()) - 1;
    const Shape limit = LimitLeadingAxes(shape, axes, kMostFlashQueries);
    return ForEachChunk(shape, limit, [&](const Box& chunk) {
      flash::Arguments arguments = {};
      SetOperands(views, chunk, arguments);
      SetScale(arguments);
      const int64_t tiles = SetTiles(launch.gpu.tuning(), chunk.shape, arguments);
      SetSplits(launch, tiles, arguments);
      const Grid grid = {tiles * arguments.splits.value, tiling_.threads(), tiling_.shared_bytes()};
      return kernel_.Launch(launch, grid, BytesOf(arguments), chunk, views);
    });
  }

 private:
  void SetOperands(std::span<const View> views, const Box& chunk,
                   flash::Arguments& arguments) const {
    arguments.queries = AddressesOf(views[step_.query], chunk);
    arguments.keys = SpansOf(step_.keys, step_.depth, views, chunk);
    arguments.values = SpansOf(step_.values, chunk.shape.back(), views, chunk);
    if (step_.mask) arguments.mask = AddressesOf(views[step_.mask->access], chunk);
    arguments.key_count = static_cast<int>(step_.key_count);
    arguments.last_key = arguments.key_count - 1;
    if (!step_.last_key) return;
    // If it is lower, then all the same no query of the launch sees a key.
    arguments.last_key = static_cast<int>(
        std::max<int64_t>(AddressesOf(views[*step_.last_key], chunk).origin, -kMostFlashQueries));
    arguments.last_key_step = 1;
  }

  // A positive scale keeps the order of the scores, so it can wait until they are exponents.
  void SetScale(flash::Arguments& arguments) const {
    const float scale = step_.scale();
    const bool can_wait = !step_.mask && scale > 0x1p-60F && scale < 0x1p60F;
    arguments.prescale = can_wait ? 1 : scale;
    arguments.exponent_scale = static_cast<float>(std::numbers::log2e * (can_wait ? scale : 1));
  }

  // Returns the number of tiles, with those of the missing batches.
  int64_t SetTiles(const Tuning& tuning, const Shape& shape, flash::Arguments& arguments) const {
    for (int axis = 0; axis + 1 < std::ssize(shape); ++axis) {
      const bool is_of_rows = axis == axes_.heads || axis == axes_.positions;
      arguments.batch_sizes[axis] = DivisorOf(is_of_rows ? 1 : shape[axis]);
    }
    const int64_t rows = axes_.Rows(shape);
    const int64_t tiles = DivideUp(rows, tiling_.rows());
    arguments.heads = DivisorOf(axes_.Heads(shape));
    arguments.rows = static_cast<int>(rows);
    arguments.tiles = DivisorOf(tiles);

    // The more batches start their longest tiles together, the more evenly the launch ends. But the
    // other tiles should still find those keys and values in L2.
    const int64_t batches = ElementCount(shape) / shape.back() / rows;
    const int64_t batch_bytes =
        step_.key_count * (step_.depth + shape.back()) * SizeOf(step_.value_type);
    const int64_t cached_bytes = tuning.chunk_elements * kBytes<float>;
    const int64_t fitting = tiles == 1 ? batches : cached_bytes / batch_bytes;
    const int64_t sections = DivideUp(batches, std::max<int64_t>(fitting, 1));
    const int64_t section_batches = DivideUp(batches, sections);
    arguments.section_batches = DivisorOf(section_batches);
    arguments.missing_batches = static_cast<int>(sections * section_batches - batches);
    return sections * section_batches * tiles;
  }

  void SetSplits(const LaunchContext& launch, int64_t tiles, flash::Arguments& arguments) const {
    const DeviceMemory& summaries = launch.stream.workspace();
    const DeviceMemory& counters = launch.stream.counters();
    int64_t splits = std::min(tiling_.Splits(tiles, step_.key_count, launch.gpu.properties()),
                              summaries.bytes() / (tiles * tiling_.summary_bytes()));
    if (splits == 0 || tiles * kBytes < unsigned >> counters.bytes()) splits = 1;
    const int64_t split_keys = RoundUp(DivideUp(step_.key_count, splits), tiling_.keys());
    arguments.splits = DivisorOf(DivideUp(step_.key_count, split_keys));
    arguments.split_keys = static_cast<int>(split_keys);
    arguments.summaries = summaries.address();
    arguments.counters = counters.address();
  }

  const StepContext context_;
  const AttentionStep& step_;
  const RowAxes axes_;
  const FlashTiling tiling_;
  const FusedKernel kernel_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeFlashAttention(const StepContext& context,
                                               const AttentionStep& step) {
  if (!context.fast_paths.Has(FastPath::kFlashAttention) || !CanReadOperands(context, step)) {
    return nullptr;
  }
  const LoopNest& nest = context.nest;
  const RowAxes axes = RowAxes::Of(nest, step);
  if (step.last_key && !axes.CountsPositions(nest.accesses[*step.last_key].layout)) return nullptr;

  MaskRows mask_rows = MaskRows::kNone;
  std::string mask = "flash::NoMask";
  if (step.mask) {
    const bool is_shared = axes.IsConstant(nest.accesses[step.mask->access].layout);
    mask_rows = is_shared ? MaskRows::kShared : MaskRows::kOwn;
    mask = absl::StrCat("flash::Mask<", TypeName(context.TypeOf(step.mask->access)),
                        is_shared ? ", false>" : ", true>");
  }
  const auto tiling =
      FlashTiling::For(axes.Rows(nest.shape), step.depth, nest.shape.back(), mask_rows);
  const KernelBody body = {
      "attention/attention.h",
      absl::StrCat("flash::Attention<", TypeName(step.value_type), ", ", tiling.depth, ", ",
                   tiling.width, ", ", mask, ", ", tiling.Type(), ">")};
  std::optional<FusedKernel> kernel = FusedKernel::Make(context, body, kBytes<flash::Arguments>);
  if (!kernel) return nullptr;
  return std::make_unique<FlashKernel>(context, step, axes, tiling, *std::move(kernel));
}

}  // namespace halfpipe::cuda
