// The tape leaves its elements in scratch, a chunk of whole rows at a time, and they are sorted
// while they are still in L2. Elements that the tape only loads are sorted from where they are.
#include <bit>
#include <optional>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/rank/row_sorter.h"
#include "kernels/cuda/steps/rank/selection.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

class SortKernel final : public StepKernel {
 public:
  SortKernel(const StepContext& context, const SortStep& sort)
      : sort_(sort),
        length_(context.nest.row_length()),
        tape_(context),
        stored_(StoredScores(context.nest)),
        elements_(stored_ ? context.TypeOf(*stored_) : LaneType(LaneOf(sort.key_type))),
        sorter_(elements_, sort.key_type) {}

  std::vector<const std::string*> sources() const override {
    if (stored_) return {&sorter_.source()};
    return {&tape_.source(), &sorter_.source()};
  }

  Work work() const override {
    // In each level of merges, an element costs about as much as in a simple map.
    const auto levels = static_cast<double>(std::bit_width(static_cast<uint64_t>(length_)));
    constexpr double kFlopsPerLevel = 32;
    Work work = tape_.work();
    const double elements = work.map_elements;
    work += {.map_elements = levels * elements,
             .other_flops = kFlopsPerLevel * levels * elements,
             .memory_bytes = static_cast<double>(sorter_.TrafficPerElement(length_)) * elements};
    return work;
  }

  int64_t footprint_bytes() const override {
    return kBytes<SortKernel> + tape_.heap_bytes() + sorter_.heap_bytes();
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const Shape limit = LimitLeadingAxes(shape, static_cast<int>(shape.size()) - 1,
                                         launch.gpu.tuning().chunk_elements / length_);
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      RowSorter::Request request;
      (sort_.writes_positions ? request.positions : request.values) =
          views[sort_.results].From(chunk.start);
      if (stored_) {
        return sorter_.Sort(launch, chunk.shape, views[*stored_].From(chunk.start), request);
      }
      HP_ASSIGN_OR_RETURN(const ScratchArray elements,
                          ScratchArray::Make(launch, elements_, chunk.shape));
      HP_RETURN_IF_ERROR(tape_.Launch(launch, chunk, views, {}, elements.view));
      return sorter_.Sort(launch, chunk.shape, elements.view, request);
    });
  }

 private:
  const SortStep& sort_;
  const int64_t length_;
  const StepTape tape_;
  const std::optional<int> stored_;
  const DType elements_;
  const RowSorter sorter_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const SortStep& sort) {
  return std::make_unique<SortKernel>(context, sort);
}

}  // namespace halfpipe::cuda
