// Reductions over rows that outgrow a block. Each sweep recomputes the elements and reduces fixed
// segments of them, on any core; a second pass combines a row's segments in order. A reduction that
// needs another's result waits for a later sweep.
#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cpu/kernel.h"
#include "kernels/cpu/tape_machine.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kSegment = 1024;
constexpr int64_t kLaneBytes = sizeof(int64_t);  // room for either kind

// Groups the reductions by how many others they wait for in a row.
std::vector<std::vector<int>> ReductionsByLevel(const Tape& tape) {
  std::vector<std::vector<int>> levels;
  std::vector<size_t> depths(tape.size(), 0);
  for (int index = 0; index < std::ssize(tape); ++index) {
    for (const int operand : tape[index].operands) {
      if (operand >= 0) depths[index] = std::max(depths[index], depths[operand]);
    }
    if (tape[index].kind != Kind::kReduce) continue;
    if (depths[index] == levels.size()) levels.emplace_back();
    levels[depths[index]++].push_back(index);
  }
  return levels;
}

void Combine(Op op, const std::byte* partials, int64_t count, std::byte* total) {
  if (op != Op::kAdd) return simd::FindReduceKernel(op)(total, partials, 1, count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += reinterpret_cast<const float*>(partials)[i];
  *reinterpret_cast<float*>(total) = static_cast<float>(sum);
}

class LongRowKernel final : public Kernel {
 public:
  LongRowKernel(const Plan& plan, const Step& step)
      : step_(step), segments_(DivideUp(step.row_length(), kSegment)) {
    Recipe recipe{.block_columns = kSegment};
    for (const std::vector<int>& level : ReductionsByLevel(step.tape)) {
      recipe.roots = level;
      sweeps_.push_back({CompileTape(plan, step, recipe), level, std::ssize(recipe.given)});
      recipe.given.insert(recipe.given.end(), level.begin(), level.end());
      widest_level_ = std::max(widest_level_, std::ssize(level));
    }
    totals_ = std::ssize(recipe.given);
    for (const bool per_row : {true, false}) {
      recipe.roots = InstructionsOf(step, Kind::kStore);
      std::erase_if(recipe.roots, [&](int store) { return step.tape[store].per_row != per_row; });
      if (recipe.roots.empty()) continue;
      (per_row ? row_stores_ : element_stores_) = CompileTape(plan, step, recipe);
    }
  }

  Needs needs() const override {
    Needs needs{.passes = 2 * static_cast<int>(sweeps_.size()) + (element_stores_ ? 1 : 0),
                .workspace_row_bytes = row_bytes()};
    for (int pass = 0; pass < needs.passes; pass += 2) {
      const TapeProgram& program = ProgramOf(pass);
      needs.good_rows = std::max(needs.good_rows, program.good_rows);
      needs.seconds += SecondsPerElement(program) * static_cast<double>(ElementCount(step_.shape));
    }
    return needs;
  }

  int64_t TileCount(const Share& share, int pass) const override { return Cut(share, pass).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share, pass)[tile];
    std::vector<Strip> totals;
    totals.reserve(totals_);
    for (int64_t index = 0; index < totals_; ++index) {
      totals.push_back({Total(share, area.row, index), row_bytes()});
    }
    if (pass / 2 == std::ssize(sweeps_))
      return RunTape(ProgramOf(pass), *share.memory, area, totals);

    const Sweep& sweep = sweeps_[pass / 2];
    if (pass % 2 == 0) {
      return RunTape(sweep.program, *share.memory, area, totals,
                     [&](const Rect& block, int result, Strip lanes) {
                       for (int64_t row = 0; row < block.rows; ++row) {
                         std::byte* partials = Partials(share, block.row + row, result);
                         std::memcpy(partials + block.column / kSegment * lanes.pitch,
                                     lanes.Row(row), lanes.pitch);
                       }
                     });
    }
    for (int64_t row = area.row; row < area.row + area.rows; ++row) {
      for (int64_t i = 0; i < std::ssize(sweep.reductions); ++i) {
        Combine(step_.tape[sweep.reductions[i]].op, Partials(share, row, i), segments_,
                Total(share, row, sweep.first_total + i));
      }
    }
    if (&sweep != &sweeps_.back() || !row_stores_) return absl::OkStatus();
    return RunTape(*row_stores_, *share.memory, area, totals);
  }

 private:
  struct Sweep {
    TapeProgram program;
    std::vector<int> reductions;
    int64_t first_total = 0;
  };

  // A row's workspace holds all its totals, and then the partial results of one sweep.
  int64_t row_bytes() const { return (totals_ + widest_level_ * segments_) * kLaneBytes; }
  std::byte* Total(const Share& share, int64_t row, int64_t index) const {
    return share.workspace + (row - share.begin) * row_bytes() + index * kLaneBytes;
  }
  std::byte* Partials(const Share& share, int64_t row, int64_t index) const {
    return Total(share, row, totals_ + index * segments_);
  }

  const TapeProgram& ProgramOf(int pass) const {
    return element_stores_ && pass / 2 == std::ssize(sweeps_) ? *element_stores_
                                                              : sweeps_[pass / 2].program;
  }

  Grid Cut(const Share& share, int pass) const {
    constexpr int64_t kPartialsPerTile = 1 << 15;
    if (pass % 2 == 1)
      return {{share.begin, share.rows(), 0, 1}, DivideUp(kPartialsPerTile, segments_)};
    return TilesOf(ProgramOf(pass), {share.begin, share.rows(), 0, step_.row_length()},
                   share.workers, kSegment);
  }

  const Step& step_;
  const int64_t segments_;
  std::vector<Sweep> sweeps_;
  int64_t widest_level_ = 0;
  int64_t totals_ = 0;
  std::optional<TapeProgram> row_stores_;
  std::optional<TapeProgram> element_stores_;
};

}  // namespace

std::unique_ptr<Kernel> MakeLongRowKernel(const Plan& plan, const Step& step) {
  return std::make_unique<LongRowKernel>(plan, step);
}

}  // namespace halfpipe::cpu
