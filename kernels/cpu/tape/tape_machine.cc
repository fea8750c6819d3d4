#include "kernels/cpu/tape/tape_machine.h"

#include <algorithm>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/tape/block_runner.h"

namespace halfpipe::cpu {

absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> supplied, ResultSink sink) {
  BlockRunner runner(program, area, supplied);
  HP_RETURN_IF_ERROR(runner.Start(memory));
  const int64_t columns = std::min(program.block_columns, area.columns);
  const int64_t rows = std::min(program.block_rows, program.block_lanes / columns);
  for (Blocks blocks(area, rows, columns, program.frame.plane_rows); !blocks.done();) {
    const Rect block = blocks.block();
    blocks.Next();
    HP_RETURN_IF_ERROR(runner.Run(block, blocks.block()));
    for (int index = 0; index < std::ssize(program.results); ++index) {
      sink(block, index, runner.result(index));
    }
  }
  return absl::OkStatus();
}

absl::Status RunTape(const TapeProgram& program, const Share& share, const Rect& area,
                     std::span<const Strip> supplied) {
  if (share.yields != nullptr)
    return RunTape(program, *share.memory, area, supplied, *share.yields);
  HP_DCHECK(program.results.empty());
  return RunTape(program, *share.memory, area, supplied, [](const Rect&, int, Strip) {});
}

double SecondsPerElement(const TapeProgram& program) {
  constexpr double kSecondsPerAddition = 4e-11;
  return kSecondsPerAddition * static_cast<double>(program.cost + 1);
}

Grid TilesOf(const TapeProgram& program, const Rect& area, int workers, int64_t column_step) {
  constexpr double kShortestTile = 4e-6;
  constexpr double kLongestTile = 200e-6;
  if (area.rows == 0 || area.columns == 0) return {};
  const auto lasting = [&](double seconds) {
    return static_cast<int64_t>(seconds / SecondsPerElement(program)) + 1;
  };
  const int64_t elements = std::clamp(DivideUp(area.rows * area.columns, workers),
                                      lasting(kShortestTile), lasting(kLongestTile));
  // A transposed access needs `good_rows` rows to use whole cache lines. That justifies a tile of
  // up to 20 times the usual limit.
  const int64_t least_rows =
      std::min({program.good_rows, area.rows, DivideUp(lasting(20 * kLongestTile), column_step)});
  const int64_t columns = EvenPart(area.columns, elements / least_rows, column_step);
  return {area,
          EvenPart(area.rows, DivideUp(elements, std::min(columns, area.columns)), least_rows),
          columns};
}

}  // namespace halfpipe::cpu
