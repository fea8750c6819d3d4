// Steps that pass over their elements once.
#include <algorithm>
#include <array>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

// Tiles of one row share no cache line of a dense result.
constexpr int64_t kColumnStep = 64;

double SecondsOf(const Step& step, const TapeProgram& program) {
  return SecondsPerElement(program) * static_cast<double>(ElementCount(step.shape));
}

class MapKernel final : public Kernel {
 public:
  MapKernel(const Plan& plan, const Step& step)
      : step_(step),
        program_(CompileTape(plan, step, {.roots = InstructionsOf(step, Kind::kStore)})) {}

  Needs needs() const override {
    const int64_t good_rows =
        program_.good_rows > 1 ? program_.good_rows * program_.frame.columns : 1;
    return {.good_rows = good_rows, .seconds = SecondsOf(step_, program_)};
  }

  int64_t footprint_bytes() const override { return kBytes<MapKernel> + program_.heap_bytes(); }

  int64_t TileCount(const Share& share, int /*pass*/) const override {
    const auto [head, body, tail] = Cut(share);
    return head.size() + body.size() + tail.size();
  }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    const std::array<Grid, 3> parts = Cut(share);
    const Grid* part = parts.data();
    for (; tile >= part->size(); ++part) tile -= part->size();
    return RunTape(program_, *share.memory, (*part)[tile]);
  }

 private:
  // A map's share is a range of elements: the end of a row, whole rows, and the start of another.
  std::array<Grid, 3> Cut(const Share& share) const {
    const int64_t width = program_.frame.columns;
    const int64_t body = std::min(RoundUp(share.begin, width), share.end);
    const int64_t tail = std::max(share.end / width * width, body);
    const auto tiles = [&](const Rect& area) {
      return TilesOf(program_, area, share.workers, kColumnStep);
    };
    return {tiles({share.begin / width, 1, share.begin % width, body - share.begin}),
            tiles({body / width, (tail - body) / width, 0, width}),
            tiles({tail / width, 1, 0, share.end - tail})};
  }

  const Step& step_;
  const TapeProgram program_;
};

// A block holds whole rows, so all reductions happen in registers.
class ShortRowKernel final : public Kernel {
 public:
  ShortRowKernel(const Plan& plan, const Step& step)
      : step_(step),
        program_(CompileTape(
            plan, step,
            {.roots = InstructionsOf(step, Kind::kStore), .block_columns = step.row_length()})) {}

  Needs needs() const override {
    return {.good_rows = program_.good_rows, .seconds = SecondsOf(step_, program_)};
  }

  int64_t footprint_bytes() const override {
    return kBytes<ShortRowKernel> + program_.heap_bytes();
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    return RunTape(program_, *share.memory, Cut(share)[tile]);
  }

 private:
  Grid Cut(const Share& share) const {
    const int64_t width = program_.frame.columns;
    return TilesOf(program_, {share.begin, share.rows(), 0, width}, share.workers, width);
  }

  const Step& step_;
  const TapeProgram program_;
};

class TopKernel final : public Kernel {
 public:
  TopKernel(const Plan& plan, const Step& step)
      : step_(step),
        program_(CompileTape(plan, step, {.roots = InstructionsOf(step, Kind::kTopK)})),
        ranking_(MakeRanking(step, program_)) {}

  Needs needs() const override {
    return {2 + ranking_->closing_passes(), ranking_->workspace_row_bytes(), program_.good_rows,
            SecondsOf(step_, program_) + ranking_->seconds()};
  }

  int64_t footprint_bytes() const override {
    return kBytes<TopKernel> + program_.heap_bytes() + Ranking::kMostBytes;
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 1 ? Cut(share).size() : ranking_->TileCount(share, std::max(pass - 1, 0));
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass != 1) return ranking_->RunTile(share, std::max(pass - 1, 0), tile);
    return RunTape(
        program_, *share.memory, Cut(share)[tile], {},
        [&](const Rect& block, int, Strip lanes) { ranking_->Offer(share, block, lanes); });
  }

 private:
  Grid Cut(const Share& share) const {
    return TilesOf(program_, {share.begin, share.rows(), 0, program_.frame.columns}, share.workers,
                   kColumnStep);
  }

  const Step& step_;
  const TapeProgram program_;
  const std::unique_ptr<Ranking> ranking_;
};

}  // namespace

std::unique_ptr<Kernel> MakeTapeKernel(const Plan& plan, const Step& step) {
  if (step.top_k > 0) return std::make_unique<TopKernel>(plan, step);
  if (step.kind == Step::Kind::kMap) return std::make_unique<MapKernel>(plan, step);
  return std::make_unique<ShortRowKernel>(plan, step);
}

}  // namespace halfpipe::cpu
