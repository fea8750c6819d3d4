// Scans a chunk at a time. A tape that only loads is skipped, and any other leaves each chunk in
// L2. Rows that are too few to occupy the GPU are split among blocks, at the price of a second
// launch.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/cuda/kernel/scan/abi.h"
#include "kernels/cuda/steps/spread.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

using kernel::kScanSegment;
using kernel::kScanTotalBytes;

static_assert(kMaxRank <= kernel::kMostScanAxes);

class ScanKernel final : public StepKernel {
 public:
  ScanKernel(const StepContext& context, const ScanStep& scan)
      : context_(context),
        results_(scan.results),
        stored_(OnlyLoad(context.nest)),
        element_type_(stored_ ? context.TypeOf(*stored_) : LaneType(context.nest.tape.back().lane)),
        source_(ScanSource(scan.op, element_type_, context.TypeOf(results_),
                           static_cast<int>(context.nest.shape.size()))) {
    if (!stored_) tape_.emplace(context);
  }

  std::vector<const std::string*> sources() const override {
    if (tape_) return {&tape_->source(), &source_};
    return {&source_};
  }

  Work work() const override {
    // The additions in f64, of which many GPUs do one in the time of 32 in f32.
    constexpr double kFlopsPerElement = 200;
    Work work = WorkOfTape(context_, 1);
    work.other_flops += kFlopsPerElement * work.map_elements;
    work.map_elements *= 2;
    return work;
  }

  int64_t footprint_bytes() const override {
    return kBytes<ScanKernel> + static_cast<int64_t>(source_.capacity()) + kAllocationOverhead +
           (tape_ ? tape_->heap_bytes() : 0);
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const Shape limit = ChunkLimit(shape, launch.gpu.tuning());
    // Chunks of the same rows follow each other. Each reads one half of this, and writes the other.
    DeviceMemory carries;
    const int64_t half = ElementCount(limit) / limit.back() * kScanTotalBytes;
    if (limit.back() < shape.back()) {
      HP_ASSIGN_OR_RETURN(carries, launch.stream.Scratch(2 * half));
    }
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      ScratchArray elements;
      if (stored_) {
        elements.view = views[*stored_].From(chunk.start);
      } else {
        HP_ASSIGN_OR_RETURN(elements, ScratchArray::Make(launch, element_type_, chunk.shape));
        HP_RETURN_IF_ERROR(tape_->Launch(launch, chunk, views, {}, elements.view));
      }
      kernel::ScanArguments arguments = {};
      std::ranges::copy(chunk.shape, arguments.sizes);
      Describe(elements.view, arguments.elements);
      Describe(views[results_].From(chunk.start), arguments.results);
      const int64_t index = chunk.start.back() / limit.back();
      if (index > 0) arguments.carry_in = carries.address() + index % 2 * half;
      if (chunk.start.back() + chunk.shape.back() < shape.back()) {
        arguments.carry_out = carries.address() + (index + 1) % 2 * half;
      }
      return Launch(launch, chunk.shape, arguments);
    });
  }

 private:
  static void Describe(const View& view, Word* words) {
    words[0] = view.origin;
    std::ranges::copy(view.strides, words + 1);
  }

  // Whether neighbouring rows have adjacent results.
  bool is_across_rows() const {
    const Shape& strides = context_.nest.accesses[results_].layout.strides;
    return strides.size() > 1 && strides.rbegin()[1] == 1;
  }

  Shape ChunkLimit(const Shape& shape, const Tuning& tuning) const {
    // Each block of a split row adds up the totals of all the segments before its own.
    constexpr int64_t kMostSegments = 512;
    // Elements that are read in place take no scratch, so a launch can have more of them.
    constexpr int64_t kChunksInPlace = 64;
    constexpr int64_t kMostElements = int64_t{1} << 30;
    const int64_t budget =
        std::min(tuning.chunk_elements * (stored_ ? kChunksInPlace : 1), kMostElements);
    const int64_t adjacent_rows = is_across_rows() ? shape.rbegin()[1] : 1;
    const int64_t segments =
        std::clamp<int64_t>(budget / adjacent_rows / kScanSegment, 1, kMostSegments);
    const int64_t positions = std::min(shape.back(), segments * kScanSegment);
    Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()) - 1, budget / positions);
    limit.back() = positions;
    return limit;
  }

  absl::Status Launch(const LaunchContext& launch, const Shape& shape,
                      kernel::ScanArguments& arguments) const {
    const int64_t length = shape.back();
    const int64_t rows = ElementCount(shape) / length;
    const int64_t to_fill =
        launch.gpu.tuning().threads_to_fill * launch.gpu.properties().multiprocessors;
    // A small team does the least work. But it should fill the GPU, and a warp should read whole
    // sectors: 16 adjacent rows, or else 16 adjacent groups.
    constexpr int kAdjacentShift = 4;
    const int largest = std::min(
        ShiftToHold(DivideUp(length, kernel::kGroup)),
        kernel::kBlockShift - (is_across_rows() ? std::min(ShiftToHold(rows), kAdjacentShift) : 0));
    const int smallest = is_across_rows() ? 0 : std::min(kAdjacentShift, largest);
    arguments.team_shift = std::clamp(ShiftToHold(DivideUp(to_fill, rows)), smallest, largest);
    arguments.across_rows = is_across_rows() ? 1 : 0;
    arguments.rows = static_cast<int>(rows);
    arguments.row_blocks =
        static_cast<int>(DivideUp(rows, kernel::kBlockThreads >> arguments.team_shift));
    const bool splits = length > kScanSegment && 4 * (rows << arguments.team_shift) <= to_fill;
    arguments.span = splits ? kScanSegment : static_cast<int>(length);
    const int64_t parts = DivideUp(length, arguments.span);

    HP_ASSIGN_OR_RETURN(auto loaded, launch.gpu.KernelFor(source_));
    DeviceMemory totals;
    if (splits) {
      HP_ASSIGN_OR_RETURN(totals, launch.stream.Scratch((parts - 1) * rows * kScanTotalBytes));
      arguments.segment_totals = totals.address();
      arguments.only_totals = 1;
      HP_RETURN_IF_ERROR(
          launch.stream.Launch(loaded, {arguments.row_blocks * (parts - 1)}, BytesOf(arguments)));
      arguments.only_totals = 0;
    }
    return launch.stream.Launch(std::move(loaded), {arguments.row_blocks * parts},
                                BytesOf(arguments));
  }

  const StepContext context_;
  const int results_;
  const std::optional<int> stored_;
  const DType element_type_;
  const std::string source_;
  std::optional<StepTape> tape_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ScanStep& scan) {
  return std::make_unique<ScanKernel>(context, scan);
}

}  // namespace halfpipe::cuda
