#include "kernels/cuda/steps/spread.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {
namespace {

using kernel::kBlockThreads;
using kernel::kGroup;
using kernel::kWarpThreads;

// Bounded because each block of a later pass reads all of its row's partial results.
constexpr int64_t kMostSegments = 1024;
// The rows of a launch times the parts of each. It bounds the grid and the partial results.
constexpr int64_t kMostRowParts = int64_t{1} << 24;
// Tiles are placed with 32-bit arithmetic.
constexpr int64_t kMostTiledElements = int64_t{1} << 30;

Spread SpreadMap(const TapeKernel& tape, const Shape& shape) {
  const int64_t groups = ElementCount(shape) / shape.back() * DivideUp(shape.back(), tape.width);
  return {.header = {.items = groups}, .grid = {BlocksToCover(groups)}};
}

// A tile is square, unless one of its axes is short. Each side holds at least a group.
Spread SpreadTiles(const TapeKernel& tape, Shape shape) {
  constexpr int kGroupShift = std::countr_zero(unsigned{kGroup});
  int64_t& cross = shape[tape.crossing.axis];
  int64_t& last = shape.back();
  const int wanted = std::max(kernel::kTileShift / 2, kernel::kTileShift - ShiftToHold(last));
  const int shift = std::clamp(std::min(wanted, ShiftToHold(cross)), kGroupShift,
                               kernel::kTileShift - kGroupShift);
  cross = DivideUp(cross, int64_t{1} << shift);
  last = DivideUp(last, int64_t{1} << (kernel::kTileShift - shift));
  return {.header = {.cross_shift = shift}, .grid = {ElementCount(shape)}};
}

// Chooses the segments and the team size of a row. They depend only on its length, and so the order
// of a sum does too.
Spread CutRow(const TapeKernel& tape, const Shape& shape, const Tuning& tuning) {
  const int64_t length = ElementCount(Shape(shape.end() - tape.row_rank, shape.end()));
  Spread spread;
  kernel::Header& header = spread.header;
  header.items = ElementCount(shape) / length;
  header.row_length = length;
  header.segment_length =
      tape.holds_rows ? length : RoundUp(DivideUp(length, kMostSegments), tuning.segment_length);
  header.segments = static_cast<int>(DivideUp(length, header.segment_length));
  const int64_t members = DivideUp(length, int64_t{kernel::kHeldGroups} * kGroup);
  header.team_shift = header.segments > 1 ? kernel::kBlockShift
                                          : std::min(ShiftToHold(members), kernel::kBlockShift);
  const int64_t pieces =
      tape.crossing.axis < 0 ? 1 : DivideUp(1 << header.team_shift, kWarpThreads);
  spread.parts = header.segments * pieces;
  return spread;
}

// Sets the shape of a block of a column reduction, and returns its number of rows. More rows make
// longer runs in memory, and fewer leave more threads for each.
int ShapeColumnBlock(Spread& spread, const Gpu& gpu) {
  const int64_t threads_to_fill = gpu.tuning().threads_to_fill * gpu.properties().multiprocessors;
  kernel::Header& header = spread.header;
  const int members = std::min(1 << header.team_shift, kWarpThreads);
  const int64_t all_members = header.items * spread.parts * members;
  header.turns = std::min(members, kernel::kMostColumnTurns);
  // Halving the turns doubles the threads. It stops at 16 rows, which are one sector of f16.
  while (header.turns > 1 && header.turns * kBlockThreads > 16 * members &&
         all_members < header.turns * threads_to_fill) {
    header.turns /= 2;
  }
  const int all_rows = 1 << ShiftToHold(header.items);
  while (header.turns > 1 && header.turns * kBlockThreads > all_rows * members) header.turns /= 2;

  const int threads_per_row = members / header.turns;
  const int rows =
      std::clamp(all_rows, kWarpThreads / threads_per_row, kBlockThreads / threads_per_row);
  header.cross_shift = ShiftToHold(rows);
  spread.grid.threads = rows * threads_per_row;
  return rows;
}

}  // namespace

int ShiftToHold(int64_t count) {
  return std::countr_zero(std::bit_ceil(static_cast<uint64_t>(count)));
}

Shape LaunchLimit(const TapeKernel& tape, const Shape& shape, const Tuning& tuning) {
  if (tape.row_rank > 0) {
    return LimitLeadingAxes(shape, tape.rank - tape.row_rank,
                            kMostRowParts / CutRow(tape, shape, tuning).parts);
  }
  return tape.crossing.axis < 0 ? shape : LimitLeadingAxes(shape, tape.rank, kMostTiledElements);
}

Spread SpreadTape(const TapeKernel& tape, const Shape& shape, const Gpu& gpu) {
  const bool crosses = tape.crossing.axis >= 0;
  if (tape.row_rank == 0) return crosses ? SpreadTiles(tape, shape) : SpreadMap(tape, shape);
  Spread spread = CutRow(tape, shape, gpu.tuning());
  const int rows_per_block =
      crosses ? ShapeColumnBlock(spread, gpu) : kBlockThreads >> spread.header.team_shift;
  spread.header.row_blocks = static_cast<int>(DivideUp(spread.header.items, rows_per_block));
  spread.grid.blocks = spread.header.row_blocks * spread.parts;
  return spread;
}

}  // namespace halfpipe::cuda
