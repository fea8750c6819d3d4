// Elementwise steps.
#include <algorithm>
#include <array>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

class MapKernel final : public Kernel {
 public:
  MapKernel(const Plan& plan, const LoopNest& nest)
      : nest_(nest), program_(CompileTape(plan, nest, {.roots = OutputsOf(nest)})) {}

  Needs needs() const override {
    const int64_t good_rows =
        program_.good_rows > 1 ? program_.good_rows * program_.frame.columns : 1;
    return {.good_rows = good_rows,
            .seconds = SecondsPerElement(program_) * static_cast<double>(nest_.elements())};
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
    return RunTape(program_, share, (*part)[tile]);
  }

 private:
  std::array<Grid, 3> Cut(const Share& share) const {
    const auto [head, body, tail] = RectsOf(share.begin, share.end, program_.frame.columns);
    const auto tiles = [&](const Rect& area) {
      return TilesOf(program_, area, share.workers, kTileColumnStep);
    };
    return {tiles(head), tiles(body), tiles(tail)};
  }

  const LoopNest& nest_;
  const TapeProgram program_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const MapStep& /*map*/) {
  return std::make_unique<MapKernel>(context.plan, context.nest);
}

}  // namespace halfpipe::cpu
