// Reductions along rows. A row that fits one block of the tape is reduced within that block, in one
// pass. Longer rows take sweeps of two passes: the first computes the elements and reduces fixed
// segments of them, on any core, and the second combines each row's partial results in order. A
// reduction that needs another's result, as a softmax's sum needs its maximum, goes in a later
// sweep, which computes the elements again.
#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/reduce/column_kernel.h"
#include "kernels/cpu/reduce/levels.h"
#include "kernels/cpu/tape/row_kernel.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kLaneBytes = sizeof(int64_t);  // room for an f32 or an i64

void Combine(Op op, const std::byte* partials, int64_t count, std::byte* total) {
  if (op != Op::kAdd) return simd::FindReduceKernel(op)(total, partials, 1, count);
  *reinterpret_cast<float*>(total) = SumOfSegments(reinterpret_cast<const float*>(partials), count);
}

bool ReducesIntegers(const Instruction& instruction) {
  return instruction.kind == Kind::kReduce && instruction.lane == Lane::kInteger;
}

class LongRowKernel final : public Kernel {
 public:
  LongRowKernel(const Plan& plan, const LoopNest& nest)
      : nest_(nest), segments_(DivideUp(nest.row_length(), kSegment)) {
    Recipe recipe{.segment = kSegment};
    for (const std::vector<int>& level : ReductionsByLevel(nest.tape)) {
      recipe.roots = level;
      sweeps_.push_back({CompileTape(plan, nest, recipe), level, std::ssize(recipe.supplied)});
      recipe.supplied.insert(recipe.supplied.end(), level.begin(), level.end());
      widest_level_ = std::max(widest_level_, std::ssize(level));
    }
    totals_ = std::ssize(recipe.supplied);
    recipe.segment = 0;
    for (const bool per_row : {true, false}) {
      recipe.roots = nest.InstructionsOf(Kind::kStore);
      std::erase_if(recipe.roots, [&](int store) { return nest.tape[store].per_row != per_row; });
      if (recipe.roots.empty()) continue;
      (per_row ? row_stores_ : element_stores_) = CompileTape(plan, nest, recipe);
    }
  }

  Needs needs() const override {
    Needs needs{.passes = 2 * static_cast<int>(sweeps_.size()) + (element_stores_ ? 1 : 0),
                .workspace_row_bytes = row_bytes()};
    for (int pass = 0; pass < needs.passes; pass += 2) {
      const TapeProgram& program = ProgramOf(pass);
      needs.good_rows = std::max(needs.good_rows, program.good_rows);
      needs.seconds += SecondsPerElement(program) * static_cast<double>(nest_.elements());
    }
    return needs;
  }

  int64_t footprint_bytes() const override {
    int64_t bytes = kBytes<LongRowKernel> + HeapBytes(sweeps_);
    for (const Sweep& sweep : sweeps_)
      bytes += sweep.program.heap_bytes() + HeapBytes(sweep.reductions);
    if (row_stores_) bytes += row_stores_->heap_bytes();
    if (element_stores_) bytes += element_stores_->heap_bytes();
    return bytes;
  }

  int64_t TileCount(const Share& share, int pass) const override { return Cut(share, pass).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share, pass)[tile];
    const std::vector<Strip> totals = TotalsFrom(share, area.row, totals_);
    if (SweepOf(pass) == nullptr) return RunTape(*element_stores_, share, area, totals);

    const Sweep& sweep = *SweepOf(pass);
    if (!Combines(pass)) {
      const auto save = [&](const Rect& block, int result, Strip lanes) {
        const int64_t lane_bytes = SizeOf(LaneType(nest_.tape[sweep.reductions[result]].lane));
        for (int64_t row = 0; row < block.rows; ++row) {
          std::byte* partials = Partials(share, block.row + row, result);
          std::memcpy(partials + block.column / kSegment * lane_bytes, lanes.Row(row), lanes.pitch);
        }
      };
      return RunTape(sweep.program, *share.memory, area, totals, save);
    }
    for (int64_t row = area.row; row < area.row + area.rows; ++row) {
      for (int64_t i = 0; i < std::ssize(sweep.reductions); ++i) {
        Combine(nest_.tape[sweep.reductions[i]].op, Partials(share, row, i), segments_,
                Total(share, row, sweep.first_total + i));
      }
    }
    if (&sweep != &sweeps_.back() || !row_stores_) return absl::OkStatus();
    return RunTape(*row_stores_, share, area, totals);
  }

 private:
  struct Sweep {
    TapeProgram program;
    std::vector<int> reductions;
    int64_t first_total = 0;
  };

  // Each sweep has two passes, of which the second combines partial results. If the tape has
  // per-element stores, one more pass after the sweeps makes them.
  static bool Combines(int pass) { return pass % 2 == 1; }
  const Sweep* SweepOf(int pass) const {
    return pass / 2 < std::ssize(sweeps_) ? &sweeps_[pass / 2] : nullptr;
  }

  // A row's workspace holds all its totals, and then the partial results of one sweep.
  int64_t row_bytes() const { return (totals_ + widest_level_ * partial_lanes_) * kLaneBytes; }
  std::byte* Total(const Share& share, int64_t row, int64_t index) const {
    return share.workspace + (row - share.begin) * row_bytes() + index * kLaneBytes;
  }
  std::byte* Partials(const Share& share, int64_t row, int64_t index) const {
    return Total(share, row, totals_ + index * partial_lanes_);
  }

  std::vector<Strip> TotalsFrom(const Share& share, int64_t row, int64_t count) const {
    std::vector<Strip> totals(count);
    for (int64_t i = 0; i < count; ++i) totals[i] = {Total(share, row, i), row_bytes()};
    return totals;
  }

  const TapeProgram& ProgramOf(int pass) const {
    const Sweep* sweep = SweepOf(pass);
    return sweep != nullptr ? sweep->program : *element_stores_;
  }

  Grid Cut(const Share& share, int pass) const {
    constexpr int64_t kPartialsPerTile = 1 << 15;
    if (Combines(pass))
      return {{share.begin, share.rows(), 0, 1}, DivideUp(kPartialsPerTile, segments_)};
    return TilesOf(ProgramOf(pass), {share.begin, share.rows(), 0, nest_.row_length()},
                   share.workers, kSegment);
  }

  const LoopNest& nest_;
  const int64_t segments_;
  std::vector<Sweep> sweeps_;
  int64_t widest_level_ = 0;
  int64_t totals_ = 0;
  std::optional<TapeProgram> row_stores_;
  std::optional<TapeProgram> element_stores_;
  // The room for one reduction's partial results. Two floats share a lane.
  const int64_t partial_lanes_ =
      DivideUp(segments_, std::ranges::any_of(nest_.tape, ReducesIntegers) ? 1 : 2);
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ReduceStep& /*reduce*/) {
  if (RunsBetterColumnwise(context.nest)) return MakeColumnKernel(context);
  if (context.nest.row_length() <= kLongestRow) return MakeRowKernel(context);
  return std::make_unique<LongRowKernel>(context.plan, context.nest);
}

}  // namespace halfpipe::cpu
