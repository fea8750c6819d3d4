// A scatter first stores its table, as a map does, and then applies the updates with the algorithm
// that suits them.
#include <memory>
#include <string>

#include "kernels/cpu/scatter/algorithms.h"

namespace halfpipe::cpu {
namespace {

// The two algorithms for floats add in different orders. Only the width chooses between them, so a
// row's bits do not depend on the other rows.
std::unique_ptr<Kernel> MakeScatterAlgorithm(const ScatterOperands& operands, bool adds) {
  constexpr int64_t kLeastWideRow = 16;
  const bool is_narrow = operands.width() < kLeastWideRow;
  if (adds && IsFloat(operands.dtype())) {
    return is_narrow ? MakeAccumulatingScatter(operands) : MakeSortingScatter(operands);
  }
  if (adds && is_narrow && AccumulatorSetsFor(operands) > 1) {
    return MakeAccumulatingScatter(operands);
  }
  return MakeDirectScatter(operands, adds);
}

LoopNest WithElementsAsRows(LoopNest nest) {
  nest.row_rank = 0;
  return nest;
}

class ScatterKernel final : public Kernel {
 public:
  ScatterKernel(const StepContext& context, const ScatterStep& scatter)
      : map_(WithElementsAsRows(context.nest)),
        copy_(MakeKernel({context.plan, map_, context.tuning, map_.elements()}, MapStep())),
        operands_(context, scatter),
        updater_(MakeScatterAlgorithm(operands_, scatter.adds)) {}

  Needs needs() const override {
    Needs needs = updater_->needs();
    ++needs.passes;
    needs.seconds += copy_->needs().seconds;
    return needs;
  }

  std::string algorithm() const override { return updater_->algorithm(); }

  int64_t footprint_bytes() const override {
    return kBytes<ScatterKernel> + HeapBytes(map_) + copy_->footprint_bytes() +
           updater_->footprint_bytes() + 2 * kAllocationOverhead;
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? copy_->TileCount(ForCopy(share), 0) : updater_->TileCount(share, pass - 1);
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    return pass == 0 ? copy_->RunTile(ForCopy(share), 0, tile)
                     : updater_->RunTile(share, pass - 1, tile);
  }

 private:
  Share ForCopy(Share share) const {
    share.end = map_.elements();
    return share;
  }

  const LoopNest map_;
  const std::unique_ptr<Kernel> copy_;
  const ScatterOperands operands_;
  const std::unique_ptr<Kernel> updater_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ScatterStep& scatter) {
  return std::make_unique<ScatterKernel>(context, scatter);
}

}  // namespace halfpipe::cpu
