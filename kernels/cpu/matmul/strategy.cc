#include "kernels/cpu/matmul/strategy.h"

#include <array>

#include "kernels/base/check.h"

namespace halfpipe::cpu {

std::span<const Strategy* const> AllStrategies() {
  using enum Orientation;
  static const std::array all = {&Dots(),
                                 &SmallBatchAcrossLanes(),
                                 &SmallBatch(),
                                 &StreamingRows(kTransposed),
                                 &StreamingColumns(kTransposed),
                                 &PanelsOfPairs(kTransposed),
                                 &Panels(kTransposed),
                                 &StreamingRows(kAsGiven),
                                 &StreamingColumns(kAsGiven),
                                 &PanelsOfPairs(kAsGiven),
                                 &Panels(kAsGiven)};
  return all;
}

const Strategy& ChooseStrategy(const Batch& shape, const std::string& forced) {
  for (const Strategy* strategy : AllStrategies()) {
    if (!forced.empty() && strategy->name() == forced && strategy->CanRun(shape)) return *strategy;
  }
  for (const Strategy* strategy : AllStrategies()) {
    if (strategy->CanRun(shape) && strategy->IsFastFor(shape)) return *strategy;
  }
  HP_UNREACHABLE();
}

}  // namespace halfpipe::cpu
