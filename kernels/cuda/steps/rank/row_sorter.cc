#include "kernels/cuda/steps/rank/row_sorter.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/cuda/steps/rank/selection.h"
#include "kernels/cuda/steps/spread.h"

namespace halfpipe::cuda {
namespace {

int MergeCount(int64_t length) { return std::max(ShiftToHold(length) - kernel::kSortTileShift, 0); }

}  // namespace

RowSorter::RowSorter(DType elements, DType values)
    : key_bytes_(values == DType::kI64 ? 16 : 8), source_(SortSource(elements, values)) {
  HP_DCHECK(LaneOf(elements) == LaneOf(values));
}

int64_t RowSorter::heap_bytes() const {
  return static_cast<int64_t>(source_.capacity()) + kAllocationOverhead;
}

int64_t RowSorter::TrafficPerElement(int64_t length) const {
  return int64_t{2} * key_bytes_ * (1 + MergeCount(length));
}

absl::Status RowSorter::Sort(const LaunchContext& launch, const Shape& shape, const View& elements,
                             const Request& request) const {
  // A key has 32 bits for its column, and one value of those marks padding.
  constexpr int64_t kMostSortedAtOnce = 0xffffffff;
  if (ElementCount(shape) > kMostSortedAtOnce) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a GPU sorts at most ", kMostSortedAtOnce, " elements at once, not ", ElementCount(shape)));
  }
  const int64_t length = shape.back();
  const int64_t rows = ElementCount(shape) / length;
  const auto array_of = [](const std::optional<View>& view) {
    return view ? RowArrayOf(*view) : kernel::RowArray{};
  };
  kernel::SortArguments arguments = {
      .elements = RowArrayOf(elements),
      .labels = array_of(request.labels),
      .values = array_of(request.values),
      .positions = array_of(request.positions),
      .rows = rows,
      .columns = length,
      .kept = request.kept.value_or(length),
      .leading_axes = static_cast<int>(shape.size()) - 1,
      .row_shift = std::min(ShiftToHold(length), kernel::kSortTileShift),
      .tiles_per_row = static_cast<unsigned>(DivideUp(length, kernel::kSortTile)),
      .descends = request.descends ? 1 : 0};
  HP_DCHECK(arguments.leading_axes <= kernel::kMostLeadingAxes);
  std::copy_n(shape.begin(), arguments.leading_axes, arguments.sizes);

  const int merges = MergeCount(length);
  std::array<DeviceMemory, 2> keys;
  for (int i = 0; i < std::min(merges, 2); ++i) {
    HP_ASSIGN_OR_RETURN(keys[i], launch.stream.Scratch(rows * length * key_bytes_));
  }
  HP_ASSIGN_OR_RETURN(const auto loaded, launch.gpu.KernelFor(source_));
  const Grid grid = {
      .blocks = DivideUp(rows, kernel::kSortTile >> arguments.row_shift) * arguments.tiles_per_row,
      .shared_bytes = kernel::kSelectionCounterBytes + kernel::kSortSlots * key_bytes_};
  for (int pass = 0; pass <= merges; ++pass) {
    arguments.source = arguments.target;
    arguments.target = pass < merges ? keys[pass % 2].address() : 0;
    HP_RETURN_IF_ERROR(launch.stream.Launch(loaded, grid, BytesOf(arguments)));
    arguments.run = Word{kernel::kSortTile} << pass;
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
