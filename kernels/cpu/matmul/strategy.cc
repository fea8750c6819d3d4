#include "kernels/cpu/matmul/strategy.h"

#include <array>

#include "kernels/base/check.h"
#include "kernels/cpu/common/grid.h"

namespace halfpipe::cpu {

absl::StatusOr<Strip> Strategy::MultiplyPieces(std::span<const Product> pieces) const {
  return Panels(Orientation::kAsGiven).MultiplyPieces(pieces);
}

std::span<const Strategy* const> AllStrategies() {
  using enum Orientation;
  static const std::array all = {&Dots(),
                                 &SmallBatchAcrossLanes(),
                                 &Triangle(),
                                 &StreamingGroups(kTransposed),
                                 &StreamingRows(kTransposed),
                                 &StreamingColumns(kTransposed),
                                 &StreamingGroups(kAsGiven),
                                 &StreamingRows(kAsGiven),
                                 &StreamingColumns(kAsGiven),
                                 &Stationary(),
                                 &PanelsOfPairs(kTransposed),
                                 &Panels(kTransposed),
                                 &PanelsOfPairs(kAsGiven),
                                 &Panels(kAsGiven)};
  return all;
}

const Strategy& ChooseStrategy(const Batch& shape, int64_t most_rows, const std::string& forced) {
  for (const Strategy* strategy : AllStrategies()) {
    if (!forced.empty() && strategy->name() == forced && strategy->CanRun(shape)) return *strategy;
  }
  Batch in_band = shape;
  if (shape.first.rows > most_rows) {
    in_band.first.rows = EvenPart(shape.first.rows, most_rows);
  }
  for (const Strategy* strategy : AllStrategies()) {
    if (strategy->CanRun(shape) && strategy->IsFastFor(in_band)) return *strategy;
  }
  HP_UNREACHABLE();
}

const Strategy& StrategyForLayouts(Batch& tile, const std::string& forced) {
  HP_DCHECK(tile.count == 1);
  for (simd::Matrix* matrix : {&tile.first.a, &tile.first.b}) {
    const InterleavedMemory* memory = matrix->interleaved;
    if (memory != nullptr && matrix->row_stride >= 0 && matrix->column_stride >= 0 &&
        matrix->data >= memory->data + memory->layout.bytes()) {
      matrix->interleaved = nullptr;
    }
  }
  return ChooseStrategy(tile, tile.first.rows, forced);
}

}  // namespace halfpipe::cpu
