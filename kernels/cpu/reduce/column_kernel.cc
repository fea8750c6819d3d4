// Each level of reductions takes one sweep over the elements. If the rows are cut into segments, a
// second pass then combines those. A last pass makes the per-element stores, if there are any.
#include "kernels/cpu/reduce/column_kernel.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/common/transposed.h"
#include "kernels/cpu/reduce/column_chains.h"
#include "kernels/cpu/reduce/column_nests.h"
#include "kernels/cpu/reduce/levels.h"
#include "kernels/cpu/tape/block_runner.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

// Each reduction's chains take scratch that no budget counts, so these two bound it.
constexpr int64_t kMostReductions = 16;
constexpr int64_t kMostChainColumns = 2048;  // of all the reductions of a level

class ColumnKernel final : public Kernel {
 public:
  explicit ColumnKernel(const StepContext& context)
      : nests_(context.plan, context.nest),
        across_(nests_.rows.shape.back()),
        length_(context.nest.row_length()),
        segment_(length_ > kLongestRow ? kSegment : length_),
        segments_(DivideUp(length_, segment_)) {
    const auto compile = [&](const LoopNest& nest, const std::vector<int>& stores) {
      return stores.empty() ? std::nullopt
                            : std::optional(CompileTape(nests_.buffers, nest, {.roots = stores}));
    };
    for (const ColumnNests::Level& level : nests_.levels) {
      Sweep& sweep = sweeps_.emplace_back(
          Sweep{CompileTape(nests_.buffers, nests_.elements,
                            {.roots = level.yields, .caller_accumulates = true}),
                compile(nests_.rows, level.stores)});
      for (size_t i = 0; i < level.ops.size(); ++i) {
        sweep.loops.emplace_back(level.ops[i],
                                 sweep.program.locations[sweep.program.results[i]].dtype);
      }
      if (segments_ > 1) partials_ = std::max(partials_, std::ssize(level.ops) * segments_);
    }
    element_stores_ = compile(nests_.elements, nests_.element_stores);
  }

  Needs needs() const override {
    double seconds = element_stores_ ? SecondsPerElement(*element_stores_) : 0;
    for (const Sweep& sweep : sweeps_) seconds += SecondsPerElement(sweep.program);
    return {
        .passes = passes_per_sweep() * static_cast<int>(sweeps_.size()) + (element_stores_ ? 1 : 0),
        .workspace_row_bytes = (nests_.total_count() + partials_) * kBytes<int64_t>,
        .good_rows = std::min(across_, kMostChainColumns),
        .row_multiple = across_ <= kMostChainColumns ? across_ : kTileColumnStep,
        .seconds = seconds * static_cast<double>(nests_.elements.elements())};
  }

  std::string algorithm() const override { return "columnwise"; }

  int64_t footprint_bytes() const override {
    int64_t bytes = kBytes<ColumnKernel> + nests_.heap_bytes() + HeapBytes(sweeps_);
    for (const Sweep& sweep : sweeps_) {
      bytes += sweep.program.heap_bytes() + HeapBytes(sweep.loops);
      if (sweep.row_stores) bytes += sweep.row_stores->heap_bytes();
    }
    return bytes + (element_stores_ ? element_stores_->heap_bytes() : 0);
  }

  int64_t TileCount(const Share& share, int pass) const override { return Cut(share, pass).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share, pass)[tile];
    const Memory memory(*this, share);
    const size_t level = pass / passes_per_sweep();
    if (level == sweeps_.size()) return StoreElements(memory, area);
    if (Combines(pass)) {
      CombineSegments(memory, level, area);
    } else {
      HP_RETURN_IF_ERROR(Reduce(memory, level, area));
      if (segments_ > 1) return absl::OkStatus();
    }
    if (!sweeps_[level].row_stores) return absl::OkStatus();
    for (const Rect& rows : RowsOf(area)) {
      if (rows.rows > 0) HP_RETURN_IF_ERROR(Run(*sweeps_[level].row_stores, memory, rows));
    }
    return absl::OkStatus();
  }

 private:
  struct Sweep {
    TapeProgram program;
    std::optional<TapeProgram> row_stores;
    std::vector<ColumnLoops> loops;  // by result
  };

  // The step's buffers, and the workspace: arrays of one lane for each row of the share. The totals
  // come first, and then each segment's partial results for one sweep.
  class Memory final : public BandMemory {
   public:
    Memory(const ColumnKernel& kernel, const Share& share) : kernel_(kernel), share_(share) {}

    Region RegionOf(int access) const override {
      const int total = access - kernel_.nests_.first_total;
      return total < 0 ? share_.memory->RegionOf(access) : Region{Array(total), share_.begin};
    }
    std::byte* Total(int total, int64_t row, int64_t lane_bytes) const {
      return Array(total) + (row - share_.begin) * lane_bytes;
    }
    std::byte* Partial(int64_t result, int64_t segment, int64_t row, int64_t lane_bytes) const {
      return Array(kernel_.nests_.total_count() + result * kernel_.segments_ + segment) +
             (row - share_.begin) * lane_bytes;
    }

   private:
    std::byte* Array(int64_t index) const {
      return share_.workspace + index * share_.rows() * kBytes<int64_t>;
    }

    const ColumnKernel& kernel_;
    const Share& share_;
  };

  int passes_per_sweep() const { return segments_ > 1 ? 2 : 1; }
  bool Combines(int pass) const { return segments_ > 1 && pass % 2 == 1; }

  static absl::Status Run(const TapeProgram& program, const Memory& memory, const Rect& area) {
    return RunTape(program, memory, area, {}, [](const Rect&, int, Strip) {});
  }

  // Tiles are areas of the step: some of its rows, and a range along them.
  Grid Cut(const Share& share, int pass) const {
    constexpr double kLongestTile = 300e-6;
    constexpr int64_t kPartialsPerTile = 1 << 17;
    if (Combines(pass))
      return {{share.begin, share.rows(), 0, 1}, DivideUp(kPartialsPerTile, segments_)};
    const size_t level = pass / passes_per_sweep();
    const bool stores = level == sweeps_.size();
    const double seconds = SecondsPerElement(stores ? *element_stores_ : sweeps_[level].program);
    const auto most_elements = static_cast<int64_t>(kLongestTile / seconds) + 1;
    const int64_t elements =
        std::min(DivideUp(share.rows() * length_, share.workers), most_elements);
    // The rows of a tile are adjacent in memory, so fewer of them mean shorter contiguous reads.
    // Avoiding those justifies a longer tile.
    const int64_t least_rows =
        std::clamp<int64_t>(8 * most_elements / segment_, 1, kTileColumnStep);
    const int64_t good_rows =
        std::min({8 * most_elements / segment_, kMostChainColumns,
                  DivideUp(share.rows(), segments_ > 1 || stores ? 1 : share.workers)});
    // A sweep cannot cut a segment. Stores could go row by row, but short columns are kept whole.
    const int64_t step = stores ? std::min<int64_t>(length_, 16) : segment_;
    const int64_t wanted = std::max({elements / step, least_rows, good_rows});
    // Whole matrices if one fits, or else whole rows of one.
    const int64_t rows = wanted >= across_
                             ? across_ * std::max<int64_t>(elements / (across_ * length_), 1)
                             : EvenPart(std::min(across_, share.rows()), wanted, least_rows);
    return {{share.begin, share.rows(), 0, length_},
            rows,
            EvenPart(length_, elements / std::min(rows, share.rows()), step)};
  }

  // A range of the step's rows, in the frame of ColumnNests::rows: the end of a matrix, whole
  // matrices, and the start of another.
  std::array<Rect, 3> RowsOf(const Rect& area) const {
    return RectsOf(area.row, area.row + area.rows, across_);
  }

  absl::Status StoreElements(const Memory& memory, const Rect& area) const {
    for (const Rect& rows : RowsOf(area)) {
      // Whole matrices are consecutive rows of the frame.
      const int64_t step = area.columns == length_ ? std::max<int64_t>(rows.rows, 1) : 1;
      for (int64_t matrix = rows.row; matrix < rows.row + rows.rows; matrix += step) {
        HP_RETURN_IF_ERROR(
            Run(*element_stores_, memory,
                {matrix * length_ + area.column, step * area.columns, rows.column, rows.columns}));
      }
    }
    return absl::OkStatus();
  }

  // Lists the parts of a tile that are reduced one by one, and the blocks of each. A short matrix
  // is cut so that each part is one block.
  void ListWork(const Sweep& sweep, const Rect& area, int64_t most_lanes, std::vector<Rect>& parts,
                std::vector<Rect>& blocks) const {
    const TapeProgram& program = sweep.program;
    const int64_t whole_columns = program.block_lanes / length_;
    const bool is_short = length_ < 2 * simd::ReductionChains() &&
                          length_ <= program.frame.plane_rows &&
                          whole_columns >= std::min(across_, kTileColumnStep);
    const int64_t most_columns =
        is_short ? whole_columns
                 : std::min(program.block_lanes, kMostChainColumns / std::ssize(sweep.loops));
    const int64_t step = std::min(most_columns, kTileColumnStep);
    for (const Rect& rows : RowsOf(area)) {
      if (rows.rows == 0) continue;
      const int64_t width = EvenPart(rows.columns, most_columns / step * step, step);
      for (int64_t matrix = rows.row; matrix < rows.row + rows.rows; ++matrix) {
        for (int64_t column = 0; column < rows.columns; column += width) {
          for (int64_t row = 0; row < area.columns; row += segment_) {
            const Rect& part = parts.emplace_back(
                Rect{matrix * length_ + area.column + row, std::min(segment_, area.columns - row),
                     rows.column + column, std::min(width, rows.columns - column)});
            const int64_t most_rows = std::min(program.block_rows, most_lanes / part.columns);
            for (Blocks cut(part, most_rows, part.columns, program.frame.plane_rows); !cut.done();
                 cut.Next()) {
              blocks.push_back(cut.block());
            }
          }
        }
      }
    }
  }

  absl::Status Reduce(const Memory& memory, size_t level, const Rect& area) const {
    const Sweep& sweep = sweeps_[level];
    const int results = static_cast<int>(sweep.loops.size());
    BlockRunner runner(sweep.program);
    HP_RETURN_IF_ERROR(runner.Start(memory));
    std::vector<Rect> parts;
    std::vector<Rect> blocks;
    ListWork(sweep, area, runner.most_lanes(), parts, blocks);
    blocks.emplace_back();  // the last one's next

    const int64_t chain_count = simd::ReductionChains();
    const int64_t chains_bytes =
        ColumnChains::kMostRows * std::min(across_, kMostChainColumns / results) * kBytes<int64_t>;
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(std::byte* const room, scratch.Get<std::byte>(results * chains_bytes));
    const Rect* block = blocks.data();
    for (const Rect& part : parts) {
      const auto out = [&](int result) {
        const int64_t row = part.row / length_ * across_ + part.column;
        const int64_t bytes = sweep.loops[result].lane_bytes;
        return segments_ == 1 ? memory.Total(nests_.levels[level].totals[result], row, bytes)
                              : memory.Partial(result, part.row % length_ / segment_, row, bytes);
      };
      const bool needs_chains = block->rows < part.rows || part.rows >= 2 * chain_count;
      for (int64_t left = part.rows; left > 0; ++block) {
        // A larger block is read in place, in several streams that the hardware follows.
        const bool is_large = block[1].rows * block[1].columns > sweep.program.block_lanes;
        HP_RETURN_IF_ERROR(runner.Run(block[0], is_large ? blocks.back() : block[1]));
        left -= block->rows;
        simd::CacheLines lines = runner.unfetched();
        for (int result = 0; result < results; ++result) {
          const simd::CacheLines prefetch = simd::TakeShare(lines, 1, results - result);
          const ColumnLoops& loops = sweep.loops[result];
          if (!needs_chains) {
            loops.of_operands(out(result), runner.RowsOf(result), part.columns, {prefetch});
            continue;
          }
          const ColumnChains chains(loops, part, chain_count, room + result * chains_bytes);
          chains.Add(*block, runner, result, prefetch);
          if (left == 0) chains.Finish(out(result));
        }
      }
    }
    return absl::OkStatus();
  }

  // A sum of floats adds its segments in f64.
  void CombineSegments(const Memory& memory, size_t level, const Rect& area) const {
    for (int result = 0; result < std::ssize(sweeps_[level].loops); ++result) {
      const ColumnLoops& loops = sweeps_[level].loops[result];
      const auto partials = [&](int64_t segment) {
        return memory.Partial(result, segment, area.row, loops.lane_bytes);
      };
      std::byte* total =
          memory.Total(nests_.levels[level].totals[result], area.row, loops.lane_bytes);
      if (loops.op != Op::kAdd) {
        for (int64_t segment = 1; segment < segments_; ++segment) {
          loops.join(partials(0), partials(0), partials(segment), nullptr, area.rows);
        }
        loops.of_lanes(total, std::array<const std::byte*, 1>{partials(0)}, area.rows);
        continue;
      }
      std::vector<double> sums(area.rows, 0);
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const auto* floats = reinterpret_cast<const float*>(partials(segment));
        for (int64_t i = 0; i < area.rows; ++i) sums[i] += floats[i];
      }
      std::ranges::transform(sums, reinterpret_cast<float*>(total),
                             [](double sum) { return static_cast<float>(sum); });
    }
  }

  const ColumnNests nests_;
  const int64_t across_;  // the columns of one matrix
  const int64_t length_;  // its rows, which are reduced
  const int64_t segment_;
  const int64_t segments_;
  int64_t partials_ = 0;  // arrays in the workspace
  std::vector<Sweep> sweeps_;
  std::optional<TapeProgram> element_stores_;
};

}  // namespace

bool RunsBetterColumnwise(const LoopNest& nest) {
  if (!ReadsAcrossRows(nest)) return false;
  // A smaller matrix is faster to transpose than its chains are to combine, and more so if its rows
  // fill no vector.
  const int64_t across = nest.shape[nest.shape.size() - nest.row_rank - 1];
  const int64_t least_elements = across < 16 ? 1536 : 512;
  return across * nest.row_length() >= least_elements &&
         std::ssize(nest.InstructionsOf(Instruction::Kind::kReduce)) <= kMostReductions;
}

std::unique_ptr<Kernel> MakeColumnKernel(const StepContext& context) {
  return std::make_unique<ColumnKernel>(context);
}

}  // namespace halfpipe::cpu
