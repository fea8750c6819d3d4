// A tile runs the tape over a few rows, sorts them in cache and stores the results. Longer rows go
// through the passes of a MergeSort.
#include <algorithm>
#include <memory>
#include <type_traits>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/rank/merge_sort.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/simd/strided_copy.h"

namespace halfpipe::cpu {
namespace {

// Dense arrays for a tile. Results pass through them if they are narrowed or strided.
struct SortBuffers {
  Scratch elements;
  Scratch results;
};
thread_local SortBuffers sort_buffers;

// Value is the type in which elements are sorted: that of the lanes, or int32_t if that holds them.
template <typename Value>
class SortKernel final : public Kernel {
 public:
  SortKernel(const StepContext& context, const SortStep& sort)
      : nest_(context.nest),
        length_(nest_.row_length()),
        writes_positions_(sort.writes_positions),
        program_(CompileTape(context.plan, nest_, {.roots = OutputsOf(nest_)})),
        results_(context.plan.buffers, nest_, program_.frame, sort.results),
        merge_sort_(length_, writes_positions_) {}

  Needs needs() const override {
    return {.passes = 1 + merge_sort_.merges(),
            .workspace_row_bytes = merge_sort_.workspace_bytes(),
            .good_rows = good_rows(),
            .seconds = seconds_per_element() * static_cast<double>(nest_.elements())};
  }

  int64_t footprint_bytes() const override {
    return kBytes<SortKernel> + program_.heap_bytes() + results_.rows.heap_bytes();
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share)[tile];
    std::byte* workspace =
        share.workspace + (area.row - share.begin) * merge_sort_.workspace_bytes();
    const auto sort = [&](simd::Sorted<Value> sorted) -> absl::Status {
      if (pass > 0) return merge_sort_.Merge(pass, workspace, area.column, area.columns, sorted);
      HP_ASSIGN_OR_RETURN(const Value* elements, Compute(share, area));
      return SortInCache(elements, area.rows, area.columns, area.column, sorted);
    };
    if (pass == merge_sort_.merges()) return Store(share, area, sort);
    return sort(merge_sort_.RunsAfter(pass, workspace, area.column));
  }

 private:
  double seconds_per_element() const {
    return SecondsPerElement(program_) +
           SortSecondsPerElement(length_, writes_positions_ || sizeof(Value) == sizeof(int64_t));
  }

  // Short rows fill the lanes of a vector, and strided rows share their cache lines.
  int64_t good_rows() const {
    constexpr int64_t kMostElements = 2 * simd::kLongestSortedRow;
    const bool is_strided = program_.good_rows > 1 || !results_.columns.Steps(1);
    if (!is_strided && length_ > simd::kLongestShortRow) return 1;
    return std::clamp<int64_t>(kMostElements / length_, 1, simd::kShortRowsAtOnce);
  }

  Grid Cut(const Share& share) const {
    // Small enough for a tile's arrays to stay in L2.
    constexpr int64_t kUsualElements = 16 << 10;
    constexpr double kShortestTile = 4e-6;
    constexpr double kLongestTile = 200e-6;
    const auto rows_lasting = [&](double seconds) {
      return static_cast<int64_t>(seconds / seconds_per_element()) / length_;
    };
    const int64_t rows =
        std::min({std::max(DivideUp(share.rows(), share.workers), rows_lasting(kShortestTile)),
                  rows_lasting(kLongestTile), kUsualElements / length_});
    return {{share.begin, share.rows(), 0, length_},
            EvenPart(share.rows(), rows, good_rows()),
            merge_sort_.segment_length()};
  }

  bool IsDense(const Walk& walk, const Rect& area) const {
    return walk.columns.Steps(1) && (area.rows == 1 || walk.rows.Steps(length_));
  }

  // The elements where they are, if the tape only loads them and they are dense. Otherwise null.
  const Value* FindStored(const Share& share, const Rect& area) const {
    const Instruction& load = nest_.tape.front();
    if (nest_.tape.size() != 2 || load.kind != Instruction::Kind::kLoad) return nullptr;
    const Walk& walk = program_.walks[load.argument];
    const Region region = share.memory->RegionOf(walk.index);
    if (SizeOf(walk.dtype) != kBytes<Value> || region.interleaved != nullptr ||
        !IsDense(walk, area)) {
      return nullptr;
    }
    return reinterpret_cast<const Value*>(walk.StripAt(region, area).data);
  }

  absl::StatusOr<const Value*> Compute(const Share& share, const Rect& area) const {
    if (const Value* stored = FindStored(share, area)) return stored;
    HP_ASSIGN_OR_RETURN(Value * elements,
                        sort_buffers.elements.Get<Value>(area.rows * area.columns));
    const auto collect = [&](const Rect& block, int /*result*/, Strip lanes) {
      Value* to = elements + (block.row - area.row) * area.columns + (block.column - area.column);
      if constexpr (std::is_same_v<Value, int32_t>) {
        const simd::LaneKernel narrow = simd::FindStoreKernel(DType::kI32);
        const bool is_flat =
            block.columns == area.columns && lanes.pitch == block.columns * kBytes<int64_t>;
        for (int64_t row = 0; row < (is_flat ? 1 : block.rows); ++row) {
          narrow(to + row * area.columns, lanes.Row(row), nullptr, nullptr,
                 (is_flat ? block.rows : 1) * block.columns);
        }
      } else {
        simd::CopyPatch({lanes.data, lanes.pitch / kBytes<Value>, 1},
                        {reinterpret_cast<std::byte*>(to), area.columns, 1}, block.rows,
                        block.columns, kBytes<Value>);
      }
    };
    HP_RETURN_IF_ERROR(RunTape(program_, *share.memory, area, {}, collect));
    return elements;
  }

  // Has `sort` write the results of `area`, straight to their buffer if it can.
  absl::Status Store(const Share& share, const Rect& area,
                     absl::FunctionRef<absl::Status(simd::Sorted<Value>)> sort) const {
    const Region region = share.memory->RegionOf(results_.index);
    const int64_t count = area.rows * area.columns;
    const int64_t result_bytes = SizeOf(results_.dtype);
    const bool narrows = !writes_positions_ && result_bytes < kBytes<Value>;
    const bool is_dense = IsDense(results_, area);
    std::byte* const place = results_.StripAt(region, area).data;

    std::byte* dense = place;
    if (narrows || !is_dense) {
      HP_ASSIGN_OR_RETURN(dense, sort_buffers.results.Get<std::byte>(
                                     count * std::max(result_bytes, kBytes<Value>)));
    }
    auto* const values = reinterpret_cast<Value*>(dense);
    HP_RETURN_IF_ERROR(writes_positions_ ? sort({.positions = reinterpret_cast<int64_t*>(dense)})
                                         : sort({.values = values}));
    if (narrows) {
      dense = place;
      if (!is_dense) {
        HP_ASSIGN_OR_RETURN(dense, sort_buffers.elements.Get<std::byte>(count * result_bytes));
      }
      Narrow(values, count, dense);
    }
    if (!is_dense) Scatter(results_, {dense, area.columns * result_bytes}, area, region);
    return absl::OkStatus();
  }

  void Narrow(const Value* values, int64_t count, std::byte* to) const {
    if constexpr (std::is_same_v<Value, float>) {
      simd::FindStoreKernel(results_.dtype)(to, values, nullptr, nullptr, count);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<std::byte>(values[i]);
    }
  }

  const LoopNest& nest_;
  const int64_t length_;
  const bool writes_positions_;
  const TapeProgram program_;
  const Walk results_;
  const MergeSort<Value> merge_sort_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const SortStep& sort) {
  if (LaneOf(sort.key_type) == Lane::kFloat) {
    return std::make_unique<SortKernel<float>>(context, sort);
  }
  if (sort.key_type == DType::kI64) return std::make_unique<SortKernel<int64_t>>(context, sort);
  return std::make_unique<SortKernel<int32_t>>(context, sort);
}

}  // namespace halfpipe::cpu
