// Running sums and products. Each block goes from the tape through the scan to memory while it is
// in L1. Lines that are too long for one tile are cut in one of two ways, neither of which changes
// a bit:
//
//   Rounds  Each pass takes the next positions of all lines, and the workspace holds their totals.
//   Split   For lines that are too few to occupy the workers. One pass totals each segment,
//           the next scans those totals, and the last scans each segment from its start.
//
// A product of floats is never split. A segment's own product could overflow where the line's,
// which may be 0 by then, does not.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/common/transposed.h"
#include "kernels/cpu/scan/scan_blocks.h"
#include "kernels/cpu/tape/block_runner.h"
#include "kernels/cpu/tape/memory_traffic.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/non_temporal.h"

namespace halfpipe::cpu {
namespace {

// How many lines have adjacent results, or 0 if those of a line are adjacent instead.
int64_t AdjacentLines(const LoopNest& nest, const ScanStep& scan) {
  const Shape& strides = nest.accesses[scan.results].layout.strides;
  return strides.size() > 1 && strides.rbegin()[1] == 1 ? nest.shape.rbegin()[1] : 0;
}

template <typename Lane>
class ScanKernel final : public Kernel {
 public:
  ScanKernel(const StepContext& context, const ScanStep& scan, int64_t across)
      : op_(scan.op),
        lines_(context.nest.row_count()),
        nest_(across > 0 ? Transposed(context.nest) : context.nest),
        program_(CompileTape(context.plan, nest_, {.roots = OutputsOf(nest_)})),
        results_(program_.walks[scan.results]),
        bypasses_caches_(BypassesCaches(context.plan.buffers[results_.access->buffer])),
        narrow_(SizeOf(results_.dtype) < kBytes<Lane> ? simd::FindStoreKernel(results_.dtype)
                                                      : nullptr),
        shape_(program_, context.nest.row_length(), across,
               std::min(program_.block_lanes, kBlockLanes)),
        loop_(simd::FindScanLoop<Lane>(op_, shape_.down_columns())),
        splits_(ShouldSplit()),
        round_length_(RoundLength()) {}

  Needs needs() const override {
    const int64_t rounds = DivideUp(shape_.length, round_length_);
    const int64_t saved = splits_ ? segments() : rounds > 1 ? 2 : 0;
    return {.passes = splits_ ? 3 : static_cast<int>(rounds),
            .workspace_row_bytes = saved * kBytes<Total>,
            .good_rows = swept_lines(),
            .seconds = (splits_ ? 2 : 1) * SecondsFor(lines_, shape_.length)};
  }

  std::string algorithm() const override { return splits_ ? "split along rows" : ""; }

  int64_t footprint_bytes() const override {
    return kBytes<ScanKernel> + HeapBytes(nest_) + program_.heap_bytes();
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return splits_ && pass == kScanTotals ? 1 : Cut(share, pass).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (!splits_ || pass != kScanTotals) {
      return Scan(share, Cut(share, pass)[tile], splits_ && pass == kTotalSegments);
    }
    for (int64_t line = share.begin; line < share.end; ++line) {
      Total total = identity();
      for (int64_t segment = 0; segment < segments(); ++segment) {
        Total& saved = *Saved(share, segment, line);
        const Total own = std::exchange(saved, total);
        total = Combine(total, own);
      }
    }
    return absl::OkStatus();
  }

 private:
  using Block = simd::ScanBlock<Lane>;
  using Total = typename Block::Total;
  enum SplitPass : uint8_t { kTotalSegments, kScanTotals, kScanSegments };

  static constexpr int64_t kBlockLanes = (16 << 10) / kBytes<Lane>;
  static_assert(kBlockLanes <= kScanSegment);
  // Down columns, a tile of fewer lines would read memory in runs that are too short.
  static constexpr int64_t kLeastColumns = 128;
  static constexpr double kUsualTile = 200e-6;
  static constexpr double kLongestTile = 800e-6;

  struct Memory {
    template <typename T, int64_t kSize>
    using Padded = std::array<T, kSize + kCacheLineBytes / sizeof(T)>;

    Padded<Lane, kBlockLanes> results;
    Padded<Lane, kBlockLanes / 2> narrowed;
    // For the lines of a sweep; see simd/scan/scan.h.
    Padded<Total, kMostSweptLines> bases;
    Padded<Total, kMostSweptLines> chains;
  };

  Total identity() const { return Block::IdentityOf(op_); }
  Total Combine(Total a, Total b) const {
    if constexpr (std::is_same_v<Lane, float>) {
      return op_ == Op::kAdd ? a + b : a * b;
    } else {
      return op_ == Op::kIntAdd ? bodies::IntAdd(a, b) : bodies::IntMultiply(a, b);
    }
  }

  bool has_bases() const { return op_ == Op::kAdd; }
  int64_t segments() const { return DivideUp(shape_.length, kScanSegment); }
  int64_t swept_lines() const {
    return shape_.down_columns() ? std::min(shape_.across, kMostSweptLines) : program_.good_rows;
  }
  int64_t least_tile_lines() const { return std::min(swept_lines(), kLeastColumns); }

  double SecondsFor(int64_t lines, int64_t positions) const {
    constexpr double kSecondsPerLaneByte = 1e-10;
    return (SecondsPerElement(program_) + kSecondsPerLaneByte * sizeof(Lane)) *
           static_cast<double>(lines) * static_cast<double>(positions);
  }
  // How many lines of this many positions take `seconds`, or the other way round.
  int64_t CountLasting(double seconds, int64_t other) const {
    return static_cast<int64_t>(seconds / SecondsFor(other, 1)) + 1;
  }

  bool ShouldSplit() const {
    constexpr int64_t kEnoughTiles = 4;
    return op_ != Op::kMultiply && lines_ < kEnoughTiles * least_tile_lines() && segments() > 1 &&
           SecondsFor(lines_, shape_.length) > kUsualTile;
  }

  int64_t RoundLength() const {
    constexpr int64_t kMostRounds = 4096;
    const int64_t positions = std::max(CountLasting(kLongestTile, std::min(swept_lines(), lines_)),
                                       shape_.length / kMostRounds);
    return EvenPart(shape_.length, positions, shape_.block_length);
  }

  // The rows of a tile are lines, and its columns are positions.
  Grid Cut(const Share& share, int pass) const {
    const int64_t swept = std::min(swept_lines(), share.rows());
    if (splits_) {
      const int64_t lines = std::min(swept, CountLasting(2 * kLongestTile, kScanSegment));
      const int64_t positions =
          std::min(CountLasting(kUsualTile, lines), DivideUp(shape_.length, share.workers));
      return {{share.begin, share.rows(), 0, shape_.length},
              EvenPart(share.rows(), lines),
              EvenPart(shape_.length, positions, kScanSegment)};
    }
    const int64_t first = pass * round_length_;
    const int64_t positions = std::min(round_length_, shape_.length - first);
    const int64_t lines =
        std::min({std::max(CountLasting(kUsualTile, positions), swept),
                  CountLasting(2 * kLongestTile, round_length_),
                  std::max(DivideUp(share.rows(), share.workers), least_tile_lines())});
    // Tiles share no matrix if they can help it, or else no cache line.
    const int64_t step = !shape_.down_columns()   ? 1
                         : lines >= shape_.across ? shape_.across
                                                  : std::min(lines, kTileColumnStep / 2);
    return {{share.begin, share.rows(), first, positions},
            EvenPart(share.rows(), lines, step),
            positions};
  }

  // The workspace has a total for each line in each slot. A split scan has a slot for each segment,
  // and one in rounds has two, for the bases and the chains.
  static Total* Saved(const Share& share, int64_t slot, int64_t line) {
    return reinterpret_cast<Total*>(share.workspace) + slot * share.rows() + (line - share.begin);
  }

  void StartSweep(const Share& share, const Rect& sweep, bool only_totals, Memory& memory) const {
    std::fill_n(memory.bases.begin(), sweep.rows, identity());
    std::fill_n(memory.chains.begin(), sweep.rows, identity());
    if (sweep.column == 0 || only_totals) return;
    if (splits_) {
      std::copy_n(Saved(share, sweep.column / kScanSegment, sweep.row), sweep.rows,
                  (has_bases() ? memory.bases : memory.chains).begin());
    } else {
      std::copy_n(Saved(share, 0, sweep.row), sweep.rows, memory.bases.begin());
      std::copy_n(Saved(share, 1, sweep.row), sweep.rows, memory.chains.begin());
    }
  }

  // Called when all lines of a sweep have reached the end of its positions.
  void EndPositions(const Share& share, const Rect& sweep, bool only_totals, Memory& memory) const {
    const int64_t end = sweep.column + sweep.columns;
    if (only_totals && (end % kScanSegment == 0 || end == shape_.length)) {
      std::copy_n(memory.chains.begin(), sweep.rows,
                  Saved(share, sweep.column / kScanSegment, sweep.row));
      std::fill_n(memory.chains.begin(), sweep.rows, identity());
    } else if (end % kScanSegment == 0 && has_bases()) {
      for (int64_t line = 0; line < sweep.rows; ++line) {
        memory.bases[line] += std::exchange(memory.chains[line], identity());
      }
    } else if (end % kScanSegment == 0 && op_ == Op::kMultiply) {
      // A subnormal times 0.9 rounds back to itself, and such products take a hundred times as
      // long.
      for (Total& chain : std::span(memory.chains).first(sweep.rows)) {
        if (std::fpclassify(chain) == FP_SUBNORMAL) chain *= 0;
      }
    }
    if (!splits_ && end % round_length_ == 0 && end < shape_.length) {
      std::copy_n(memory.bases.begin(), sweep.rows, Saved(share, 0, sweep.row));
      std::copy_n(memory.chains.begin(), sweep.rows, Saved(share, 1, sweep.row));
    }
  }

  absl::Status Scan(const Share& share, const Rect& tile, bool only_totals) const {
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(Memory* const memory, scratch.Get<Memory>(1));
    BlockRunner runner(program_);
    HP_RETURN_IF_ERROR(runner.Start(*share.memory));
    const Region region = share.memory->RegionOf(results_.index);
    const bool non_temporal = bypasses_caches_ && region.is_whole;
    const absl::Cleanup fence = [non_temporal] {
      if (non_temporal) simd::FinishNonTemporalCopies();
    };
    const bool carries = !shape_.has_whole_lines();
    for (ScanBlocks next(shape_, tile); !next.done();) {
      const ScanBlocks at = next;
      const Rect block = at.block();
      next.Next();
      HP_RETURN_IF_ERROR(runner.Run(block, next.block()));
      if (carries && at.sweep().column == tile.column && at.first_line() == 0) {
        StartSweep(share, at.sweep(), only_totals, *memory);
      }
      const Strip lanes = runner.result(0);
      loop_({.in = reinterpret_cast<const Lane*>(lanes.data),
             .pitch = lanes.pitch / kBytes<Lane>,
             .out = memory->results.data(),
             .rows = block.rows,
             .columns = block.columns,
             .length = at.sweep().columns,
             .bases = carries && has_bases() ? &memory->bases[at.first_line()] : nullptr,
             .chains = carries ? &memory->chains[at.first_line()] : nullptr});
      if (!only_totals) Write(block, *memory, region, non_temporal);
      if (carries && at.ends_positions()) EndPositions(share, at.sweep(), only_totals, *memory);
    }
    return absl::OkStatus();
  }

  void Write(const Rect& block, Memory& memory, Region region, bool non_temporal) const {
    Lane* results = memory.results.data();
    if (narrow_ != nullptr) {
      narrow_(memory.narrowed.data(), results, nullptr, nullptr, block.rows * block.columns);
      results = memory.narrowed.data();
    }
    const Strip from{reinterpret_cast<std::byte*>(results), block.columns * SizeOf(results_.dtype)};
    if (!non_temporal || !results_.columns.Steps(1) || !results_.IsEvenOver(block)) {
      return Scatter(results_, from, block, region);
    }
    const Strip to = results_.StripAt(region, block);
    if (to.pitch == from.pitch)
      return simd::NonTemporalCopy(to.data, from.data, block.rows * to.pitch);
    for (int64_t row = 0; row < block.rows; ++row) {
      simd::NonTemporalCopy(to.Row(row), from.Row(row), from.pitch);
    }
  }

  const Op op_;
  const int64_t lines_;
  const LoopNest nest_;
  const TapeProgram program_;
  const Walk& results_;
  const bool bypasses_caches_;
  const simd::LaneKernel narrow_;  // null if the results are lanes
  const ScanShape shape_;
  const simd::ScanLoop<Lane> loop_;
  const bool splits_;
  const int64_t round_length_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ScanStep& scan) {
  const int64_t across = AdjacentLines(context.nest, scan);
  if (InfoOf(scan.op).result_lane() == Lane::kInteger) {
    return std::make_unique<ScanKernel<int64_t>>(context, scan, across);
  }
  return std::make_unique<ScanKernel<float>>(context, scan, across);
}

}  // namespace halfpipe::cpu
